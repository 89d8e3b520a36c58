#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <iterator>

namespace headrace::timeline {

// The times that are taken on one row of a timeline. Perfetto drops a slice that partly overlaps
// another on its row.
class TrackRow {
 public:
  static constexpr std::size_t max_intervals = 1 << 14;

  // Takes [begin, end), unless that would cut into an earlier slice. A slice ends, and so comes,
  // after those that it encloses.
  bool try_insert(std::int64_t begin, std::int64_t end) {
    const auto first = std::ranges::upper_bound(intervals_, begin, {}, &Interval::end);
    const auto last = std::ranges::lower_bound(first, intervals_.end(), end, {}, &Interval::begin);
    if (first != last && (first->begin < begin || std::prev(last)->end > end)) return false;
    intervals_.insert(intervals_.erase(first, last), {begin, end});
    if (intervals_.size() > max_intervals) {  // the oldest gap is given up
      intervals_[1].begin = intervals_[0].begin;
      intervals_.pop_front();
    }
    return true;
  }

 private:
  struct Interval {
    std::int64_t begin;
    std::int64_t end;
  };

  std::deque<Interval> intervals_;  // the outermost slices, in order
};

}  // namespace headrace::timeline
