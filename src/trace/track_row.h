#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <iterator>

namespace headrace::timeline {

// The times that are taken on one row of a timeline. Perfetto drops a slice that partly overlaps
// another on its row.
class Row {
 public:
  static constexpr std::size_t most_remembered = 1 << 14;

  // Takes [begin, end), unless that would cut into an earlier slice. A slice ends, and so comes,
  // after those that it encloses.
  bool try_to_take(std::int64_t begin, std::int64_t end) {
    const auto first = std::ranges::upper_bound(taken_, begin, {}, &Taken::end);
    const auto last = std::ranges::lower_bound(first, taken_.end(), end, {}, &Taken::begin);
    if (first != last && (first->begin < begin || std::prev(last)->end > end)) return false;
    taken_.insert(taken_.erase(first, last), {begin, end});
    if (taken_.size() > most_remembered) {  // the oldest gap is given up
      taken_[1].begin = taken_[0].begin;
      taken_.pop_front();
    }
    return true;
  }

 private:
  struct Taken {
    std::int64_t begin;
    std::int64_t end;
  };

  std::deque<Taken> taken_;  // the outermost slices, in order
};

}  // namespace headrace::timeline
