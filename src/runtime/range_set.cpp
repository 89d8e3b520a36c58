#include "runtime/range_set.h"

#include <algorithm>
#include <utility>

namespace headrace {

RangeSet::RangeSet(std::vector<Range> ranges) : ranges_(std::move(ranges)) {
  std::erase_if(ranges_, [](const Range& range) { return range.empty(); });
  if (ranges_.empty()) return;
  bounds_ = ranges_.front();
  for (const Range& range : ranges_) {
    bounds_ = {std::min(bounds_.begin, range.begin), std::max(bounds_.end, range.end)};
  }
}

bool RangeSet::intersects_exactly(RangeSet& other) {
  if (ranges_.size() > other.ranges_.size()) return other.intersects_exactly(*this);
  other.merge();
  return std::ranges::any_of(ranges_, [&](const Range& range) {
    const Range* found = other.first_ending_after(range.begin);
    return found != nullptr && found->intersects(range);
  });
}

bool RangeSet::covers(RangeSet& other) {
  merge();
  return std::ranges::all_of(other.ranges_, [&](const Range& range) {
    const Range* found = first_ending_after(range.begin);
    return found != nullptr && found->begin <= range.begin && range.end <= found->end;
  });
}

std::vector<Range> RangeSet::merged() && {
  merge();
  return std::move(ranges_);
}

void RangeSet::merge() {
  if (std::exchange(merged_, true) || ranges_.empty()) return;
  std::ranges::sort(ranges_, {}, &Range::begin);
  std::size_t last = 0;
  for (const Range range : ranges_) {
    if (range.begin <= ranges_[last].end) {
      ranges_[last].end = std::max(ranges_[last].end, range.end);
    } else {
      ranges_[++last] = range;
    }
  }
  ranges_.resize(last + 1);
}

const Range* RangeSet::first_ending_after(std::uintptr_t address) const {
  const auto found = std::ranges::upper_bound(ranges_, address, {}, &Range::end);
  return found == ranges_.end() ? nullptr : &*found;
}

}  // namespace headrace
