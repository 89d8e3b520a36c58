// An index of values by address range.
#pragma once

#include <bit>
#include <cstdint>
#include <iterator>
#include <map>
#include <utility>

#include "headrace/op.h"

namespace headrace {

// Finds the values whose ranges intersect a query. Ranges are bucketed by the power of two of their
// length, which bounds how far before the query a match can start.
template <typename Value>
class RangeIndex {
 public:
  void add(Range range, Value value) {
    if (range.empty()) return;
    const std::uintptr_t longest = UINTPTR_MAX >> std::countl_zero(range.end - range.begin);
    by_longest_[longest].emplace(range.begin, std::pair(range, std::move(value)));
  }

  // Calls `visit` with each value whose range intersects `range`, and removes those for which it
  // returns true.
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
