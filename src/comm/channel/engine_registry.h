#pragma once

#include <memory>

#include "headrace/rendezvous.h"

namespace headrace {

// Throws if the device's back end has none.
std::shared_ptr<EngineFactory> engine_factory_of(Device device);

// Defined under backends/.
std::shared_ptr<EngineFactory> nccl_engine_factory();

}  // namespace headrace
