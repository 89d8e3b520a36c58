#pragma once

#include <memory>

#include "headrace/rendezvous.h"

namespace headrace {

// Throws if the device's back end has none.
std::shared_ptr<Fabric> fabric_of(Device device);

// Defined under backends/.
std::shared_ptr<Fabric> nccl_fabric();

}  // namespace headrace
