// Derives the dependencies between operations from the memory that they read and write.
#pragma once

#include <span>
#include <vector>

#include "headrace/op.h"
#include "headrace/program.h"

namespace headrace::graph {

// The address ranges that one operation reads and writes.
struct Footprint {
  std::vector<Range> reads;
  std::vector<Range> writes;
};

using Dependencies = std::vector<std::vector<OpIndex>>;

// Returns, for each item of a list, the earlier items that it must directly follow, in ascending
// order. They are the last writers of what it reads or writes, and the items that have since read
// what it writes.
Dependencies dependencies_among(std::span<const Footprint> list);

// Extends `producers`, which lists the items whose results each item consumes. A result may refer
// to memory that its producer used, as a view or an autograd graph does. The next writer of that
// memory must therefore follow every direct or indirect consumer of the result.
Dependencies with_consumers_of_overwritten(std::span<const Footprint> list,
                                           const Dependencies& producers);

// Sorts the indices and removes duplicates.
void sort_unique(std::vector<OpIndex>& indices);

}  // namespace headrace::graph
