// Makes a batch of copies within the host's memory as fast as the machine allows.
#pragma once

#include <span>

#include "headrace/backend.h"

namespace headrace {

// Returns when the copies are made. A large batch is spread over several threads, and bypasses the
// cache.
void copy_on_host(std::span<const hr_box> boxes);

}  // namespace headrace
