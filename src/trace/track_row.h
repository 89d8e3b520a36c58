// Decides whether an event fits on a row of a timeline.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <iterator>

namespace headrace::timeline {

// Tracks the occupied intervals of one row. Perfetto drops an event that partly overlaps another on
// its row, so such an event needs another row.
class TrackRow {
 public:
  static constexpr std::size_t max_intervals = 1 << 14;

  // Inserts [begin, end) and returns true, unless an earlier interval overlaps it without being
  // enclosed by it. Events arrive as they end, so an event arrives after those that it encloses.
  bool try_insert(std::int64_t begin, std::int64_t end) {
    const auto first = std::ranges::upper_bound(intervals_, begin, {}, &Interval::end);
    const auto last = std::ranges::lower_bound(first, intervals_.end(), end, {}, &Interval::begin);
    if (first != last && (first->begin < begin || std::prev(last)->end > end)) return false;
    intervals_.insert(intervals_.erase(first, last), {begin, end});
    if (intervals_.size() > max_intervals) {  // Merge the two oldest intervals.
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

  std::deque<Interval> intervals_;  // These are the outermost intervals, in order.
};

}  // namespace headrace::timeline
