#pragma once

#include <vector>

#include "headrace/op.h"

namespace headrace {

// A set of addresses. It is sorted only when a question cannot be answered from its bounds, since
// most ops meet nothing that is pending.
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
  // The same addresses, as few ranges in order.
  std::vector<Range> merged() &&;

 private:
  bool intersects_exactly(RangeSet& other);
  void merge();
  // The first range that ends after `address`, or null. The set must be merged.
  [[nodiscard]] const Range* first_ending_after(std::uintptr_t address) const;

  std::vector<Range> ranges_;
  Range bounds_;
  bool merged_ = false;
};

}  // namespace headrace
