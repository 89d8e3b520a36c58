// Fills targets of another floating-point type than the stored one, where a ReadItem cannot.
#pragma once

#include <functional>
#include <span>

#include "headrace/checkpoint.h"

namespace headrace {

// Returns whether a restore can convert between these types.
bool can_cast(DType from, DType to) noexcept;

struct CastTarget {
  const Checkpoint::Target* target;
  DType stored;
};

// Reads the stored elements through `read` into a buffer of bounded size, a batch at a time, and
// converts them into the targets. It rounds to the nearest value, and ties to the even one.
void read_and_cast(std::span<const CastTarget> targets,
                   const std::function<void(std::span<const Checkpoint::Target>)>& read);

}  // namespace headrace
