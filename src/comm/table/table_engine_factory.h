// Collective libraries that come as a table of collectives.h.
#pragma once

#include <memory>

#include "headrace/collectives.h"
#include "headrace/rendezvous.h"

namespace headrace {

// Copies the table, and throws if it is not one that we can use.
std::shared_ptr<EngineFactory> table_engine_factory(const hr_collectives& table);

// From a plug-in that has been loaded, or else from libheadrace_NAME_collectives.so, where NAME is
// the device's back end. Throws, with the reasons, if there is none.
std::shared_ptr<EngineFactory> plugin_engine_factory(Device device);

}  // namespace headrace
