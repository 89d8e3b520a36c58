#include "checkpoint/restore/share_plan.h"

#include <algorithm>
#include <iterator>
#include <map>
#include <set>

#include "base/errors.h"

namespace headrace {
namespace {

// Returns the ranks that have the best reach to a file, which are none if no rank can read it.
std::vector<int> nearest_ranks(std::span<const RankNeeds> needs, std::size_t file) {
  std::vector<int> ranks;
  Reach best = Reach::shared;
  for (std::size_t rank = 0; rank < needs.size(); ++rank) {
    const Reach reach = needs[rank].reach.empty() ? Reach::shared : needs[rank].reach.at(file);
    if (reach > best) {
      best = reach;
      ranks.clear();
    }
    if (reach == best) ranks.push_back(static_cast<int>(rank));
  }
  return ranks;
}

}  // namespace

SharePlan plan_sharing(std::span<const RankNeeds> needs, const CheckpointSource& source) {
  SharePlan plan{.read_bytes = std::ranges::min(needs, {}, &RankNeeds::read_bytes).read_bytes};
  // For each file and offset, these are the ranks whose need begins or ends there.
  std::map<std::size_t, std::map<std::uint64_t, std::vector<int>>> edges;
  for (std::size_t rank = 0; rank < needs.size(); ++rank) {
    for (const auto& [file, begin, end] : needs[rank].ranges) {
      for (const std::uint64_t offset : {begin, end})
        edges[file][offset].push_back(static_cast<int>(rank));
    }
  }

  std::map<std::vector<int>, std::size_t> known_sets;
  const auto index_of = [&](std::vector<int> ranks) {
    const auto [found, is_new] = known_sets.try_emplace(std::move(ranks), known_sets.size());
    if (is_new) plan.rank_sets.push_back(found->first);
    return found->second;
  };
  for (const auto& [file, ranks_by_offset] : edges) {
    const std::vector<int> nearest = nearest_ranks(needs, file);
    if (nearest.empty()) {
      fail(Kind::damaged, (source.path() / source.manifest().files.at(file).name).native(),
           " is not on the disk of any rank");
    }
    std::set<int> receivers;
    std::uint64_t begin = 0;
    for (const auto& [end, ranks] : ranks_by_offset) {
      std::vector<int> readers;
      std::ranges::copy_if(receivers, std::back_inserter(readers),
                           [&](int rank) { return std::ranges::binary_search(nearest, rank); });
      if (receivers.size() > 1 || readers.size() < receivers.size()) {
        plan.segments.push_back({{file, begin, end},
                                 index_of(readers.empty() ? nearest : readers),
                                 index_of({receivers.begin(), receivers.end()})});
      }
      for (const int rank : ranks) {
        if (receivers.erase(rank) == 0) receivers.insert(rank);
      }
      begin = end;
    }
  }
  return plan;
}

std::vector<std::vector<SharedRead>> rounds_of(const SharePlan& plan,
                                               std::span<const FileRecord> files, int rank,
                                               int ranks) {
  std::vector<std::vector<SharedRead>> rounds;
  std::vector<std::size_t> counts(static_cast<std::size_t>(ranks));
  const auto count_of = [&](int each) -> std::size_t& {
    return counts[static_cast<std::size_t>(each)];
  };
  for (const auto& [range, readers, set] : plan.segments) {
    const std::vector<int>& receivers = plan.rank_sets[set];
    const bool receives = std::ranges::binary_search(receivers, rank);
    const std::uint64_t chunk = files[range.file].chunk_bytes;
    const std::uint64_t step = std::max<std::uint64_t>(plan.read_bytes / chunk, 1) * chunk;
    for (std::uint64_t at = range.begin; at < range.end; at += step) {
      const int reader = std::ranges::min(plan.rank_sets[readers], {}, count_of);
      const std::size_t round = count_of(reader)++;
      if (round == rounds.size()) rounds.emplace_back();
      if (receives || reader == rank) {
        rounds[round].push_back(
            {{range.file, at, std::min(at + step, range.end)}, reader, &receivers});
      }
    }
  }
  return rounds;
}

}  // namespace headrace
