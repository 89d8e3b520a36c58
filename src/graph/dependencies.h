#pragma once

#include <span>
#include <vector>

#include "headrace/op.h"
#include "headrace/program.h"

namespace headrace::graph {

struct Footprint {
  std::vector<Range> reads;
  std::vector<Range> writes;
};

using Dependencies = std::vector<std::vector<OpIndex>>;

// For each item of a list, the earlier ones that it has to follow directly, in ascending order: the
// last to write what it touches, and those that have since read what it writes.
Dependencies dependencies_among(std::span<const Footprint> list);

// Adds to `takes`, which says whose results each item takes. A result may refer to the memory that
// its maker touched, as a view or an autograd graph does, so whoever writes that memory next has to
// follow all that have taken the result, at any remove.
Dependencies with_consumers_of_overwritten(std::span<const Footprint> list,
                                           const Dependencies& producers);

// Sorts, and drops repeats.
void sort_unique(std::vector<OpIndex>& indices);

}  // namespace headrace::graph
