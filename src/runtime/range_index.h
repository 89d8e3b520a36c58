#pragma once

#include <bit>
#include <cstdint>
#include <iterator>
#include <map>
#include <utility>

#include "headrace/op.h"

namespace headrace {

// Finds the values whose ranges meet a given one. Ranges are kept by the magnitude of their length,
// which bounds how far before the given one a match can start.
template <typename Value>
class RangeIndex {
 public:
  void add(Range range, Value value) {
    if (range.empty()) return;
    const std::uintptr_t longest = UINTPTR_MAX >> std::countl_zero(range.end - range.begin);
    by_longest_[longest].emplace(range.begin, std::pair(range, std::move(value)));
  }

  // Calls `visit` with each value that meets `range`, and forgets those for which it says true.
  template <typename Visit>
  void visit(Range range, const Visit& visit) {
    if (range.empty()) return;
    for (auto& [longest, by_begin] : by_longest_) {
      auto each = by_begin.lower_bound(range.begin > longest ? range.begin - longest : 0);
      while (each != by_begin.end() && each->first < range.end) {
        const auto& [found, value] = each->second;
        each = found.intersects(range) && visit(value) ? by_begin.erase(each) : std::next(each);
      }
    }
  }

 private:
  std::map<std::uintptr_t, std::multimap<std::uintptr_t, std::pair<Range, Value>>> by_longest_;
};

}  // namespace headrace
