// What the two halves of rank 0's merge share. report_merging.cpp groups the ranks by what they
// have reported, and tensor_merging.cpp makes the records of an entry's tensors from those groups.
#pragma once

#include <algorithm>
#include <array>
#include <cstring>
#include <unordered_map>
#include <utility>

#include "checkpoint/coordinator/serialization.h"
#include "checkpoint/save/write_result.h"

namespace headrace::merging {

// A file of the manifest, and an offset in its data.
using Place = std::pair<std::size_t, std::uint64_t>;

// Numbers the files of all ranks, and finds the places of the pieces.
class Places {
 public:
  // Adds the files to the manifest. Those whose names differ only by the rank get consecutive
  // numbers, so that evenly sharded tensors form grids.
  Places(std::vector<WriteResult> results, Manifest& manifest);

  // Reads the place of a piece that `rank` has reported, and whether other ranks may hold it too.
  std::pair<Place, bool> take(std::string_view& in, int rank) const {
    if (const std::uint64_t value = wire::take_number(in)) return {values_.at(value - 1), true};
    const std::size_t file = number_of(rank, wire::take_number(in));
    return {{file, wire::take_number(in)}, false};
  }

 private:
  [[nodiscard]] std::size_t number_of(int rank, std::size_t file) const {
    return numbers_.at(first_of_rank_[static_cast<std::size_t>(rank)] + file);
  }

  std::vector<std::size_t> first_of_rank_;
  std::vector<std::size_t> numbers_;
  std::vector<Place> values_;
};

// The ranks that have reported the same part.
struct RankGroup {
  std::string_view part;
  int first_rank;
  std::vector<int> ranks{};

  // Returns the pieces of the tensor at this position among those of the part.
  [[nodiscard]] std::string_view pieces_of(std::size_t position) const {
    std::array<std::uint32_t, 2> bounds{};
    std::memcpy(bounds.data(), bounds_at(position), sizeof bounds);
    return part.substr(bounds[1], bounds[0] - bounds[1]);
  }

  [[nodiscard]] const char* bounds_at(std::size_t position) const {
    return &part[part.size() - ((position + 2) * sizeof(std::uint32_t))];
  }
};

class RankGroups {
 public:
  void add(const DistinctParts& reports, std::size_t number, int rank) {
    const auto [found, is_new] = by_number_.try_emplace(number, all.size());
    if (is_new) all.push_back({reports[number], rank});
    all[found->second].ranks.push_back(rank);
  }

  std::vector<RankGroup> all;

 private:
  std::unordered_map<std::size_t, std::size_t> by_number_;
};

// The ranks whose entry has the same tensors.
struct Schema {
  std::string_view tensors;
  int first_rank;
  RankGroups wholes{};
  RankGroups shards{};
};

// The groups of ranks that have one value.
using Holders = std::vector<const RankGroup*>;

Ranks rank_ranges_of(const Holders& holders);

// Calls visit(value, ranks) for each value, the commonest first. If every rank has a value, the
// commonest gets an empty list, which stands for all other ranks.
template <typename Values, typename Visit>
void for_each_variant(const Values& values, int ranks, const Visit& visit) {
  std::vector<std::tuple<std::ptrdiff_t, int, const typename Values::value_type*>> order;
  std::ptrdiff_t without = ranks;
  for (const auto& each : values) {
    auto& [minus_count, first_rank, value] = order.emplace_back(0, ranks, &each);
    for (const RankGroup* group : each.second) {
      minus_count -= std::ssize(group->ranks);
      first_rank = std::min(first_rank, group->first_rank);
    }
    without += minus_count;
  }
  std::ranges::sort(order);
  for (bool is_default = without == 0; const auto& [minus_count, first_rank, each] : order)
    visit(each->first, std::exchange(is_default, false) ? Ranks() : rank_ranges_of(each->second));
}

// Adds the tensors of these schemas to the entry, and throws if they do not fit together.
void merge_tensors(const std::vector<Schema>& schemas, const Places& places, int ranks,
                   EntryRecord& entry);

}  // namespace headrace::merging
