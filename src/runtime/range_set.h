// A set of address ranges.
#pragma once

#include <vector>

#include "headrace/op.h"

namespace headrace {

// Holds a set of addresses. The ranges are sorted only when their bounds cannot answer a query,
// since most ops conflict with no pending task.
class RangeSet {
 public:
  RangeSet() = default;
  explicit RangeSet(std::vector<Range> ranges);

  [[nodiscard]] bool empty() const noexcept { return ranges_.empty(); }
  [[nodiscard]] Range bounds() const noexcept { return bounds_; }
  bool intersects(RangeSet& other) {
    return bounds_.intersects(other.bounds_) && intersects_exactly(other);
  }
  bool covers(RangeSet& other);
  // Returns the same addresses as sorted, disjoint ranges.
  std::vector<Range> merged() &&;

 private:
  bool intersects_exactly(RangeSet& other);
  void merge();
  // Returns the first range that ends after `address`, or null. The set must already be merged.
  [[nodiscard]] const Range* first_ending_after(std::uintptr_t address) const;

  std::vector<Range> ranges_;
  Range bounds_;
  bool merged_ = false;
};

}  // namespace headrace
