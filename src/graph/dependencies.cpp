#include "graph/dependencies.h"

#include <algorithm>
#include <cstdint>
#include <iterator>
#include <map>
#include <optional>
#include <ranges>
#include <utility>

namespace headrace::graph {
namespace {

// Records the last writer and the later readers of every address. Adjacent addresses that have had
// the same users share one interval.
class AccessMap {
 public:
  void read(Range range, OpIndex reader, std::vector<OpIndex>& follows) {
    for (auto& [begin, users] : intervals_in(range)) {
      if (users.writer) follows.push_back(*users.writer);
      if (users.readers.empty() || users.readers.back() != reader) users.readers.push_back(reader);
    }
  }

  void write(Range range, OpIndex writer, std::vector<OpIndex>& follows) {
    const auto covered = intervals_in(range);
    if (covered.empty()) return;
    for (const auto& [begin, users] : covered) {
      if (users.writer) follows.push_back(*users.writer);
      follows.insert(follows.end(), users.readers.begin(), users.readers.end());
    }
    covered.begin()->second = {writer, {}};
    intervals_.erase(std::next(covered.begin()), covered.end());
  }

 private:
  struct Users {
    std::optional<OpIndex> writer;
    std::vector<OpIndex> readers;
  };
  // The key is the first address of an interval.
  using Intervals = std::map<std::uintptr_t, Users>;

  Intervals::iterator cut_at(std::uintptr_t address) {
    const auto holder = std::prev(intervals_.upper_bound(address));
    return intervals_.try_emplace(address, holder->second).first;
  }

  std::ranges::subrange<Intervals::iterator> intervals_in(Range range) {
    return {cut_at(range.begin), cut_at(range.end)};
  }

  Intervals intervals_{{0, {}}};
};

}  // namespace

Dependencies dependencies_among(std::span<const Footprint> list) {
  AccessMap accesses;
  Dependencies all(list.size());
  for (OpIndex i = 0; i < list.size(); ++i) {
    std::vector<OpIndex>& follows = all[i];
    for (const Range range : list[i].reads) accesses.read(range, i, follows);
    for (const Range range : list[i].writes) accesses.write(range, i, follows);
    std::erase(follows, i);
    sort_unique(follows);
  }
  return all;
}

Dependencies with_consumers_of_overwritten(std::span<const Footprint> list,
                                           const Dependencies& producers) {
  AccessMap accesses;
  Dependencies all = producers;
  Dependencies consumers(list.size());
  std::vector<OpIndex> seen_by(list.size(), list.size());
  for (OpIndex i = 0; i < list.size(); ++i) {
    std::vector<OpIndex> todo;
    for (const Range range : list[i].reads) accesses.read(range, i, todo);
    todo.clear();
    for (const Range range : list[i].writes) accesses.write(range, i, todo);
    seen_by[i] = i;
    while (!todo.empty()) {
      const OpIndex next = todo.back();
      todo.pop_back();
      if (std::exchange(seen_by[next], i) == i) continue;
      if (consumers[next].empty()) all[i].push_back(next);
      todo.insert(todo.end(), consumers[next].begin(), consumers[next].end());
    }
    for (const OpIndex producer : producers[i]) consumers[producer].push_back(i);
  }
  return all;
}

void sort_unique(std::vector<OpIndex>& indices) {
  std::ranges::sort(indices);
  indices.erase(std::ranges::unique(indices).begin(), indices.end());
}

}  // namespace headrace::graph
