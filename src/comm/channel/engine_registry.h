// This file finds the collective library for each device back end.
#pragma once

#include <memory>

#include "headrace/rendezvous.h"

namespace headrace {

// Returns the factory for the device's back end. It throws if there is none.
std::shared_ptr<EngineFactory> engine_factory_of(Device device);

// Returns a factory for NCCL and RCCL. It is defined in backends/nccl.
std::shared_ptr<EngineFactory> nccl_engine_factory();

}  // namespace headrace
