// This file makes engine factories for the collective libraries that implement the C table of
// collectives.h.
#pragma once

#include <memory>

#include "headrace/collectives.h"
#include "headrace/rendezvous.h"

namespace headrace {

// Returns a factory that uses a copy of the table. It throws if the table is invalid.
std::shared_ptr<EngineFactory> table_engine_factory(const hr_collectives& table);

// Returns a factory from a plug-in that is already loaded, or else from
// libheadrace_NAME_collectives.so, where NAME is the device's back end. If there is none, it throws
// an error with the reasons.
std::shared_ptr<EngineFactory> plugin_engine_factory(Device device);

}  // namespace headrace
