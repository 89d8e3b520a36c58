#include "checkpoint/save/dedup.h"

#include <algorithm>
#include <functional>
#include <unordered_map>
#include <utility>

namespace headrace {
namespace {

// Each writer adds files that every reader has to open. So a small value goes to its first holder,
// and only a limited number of holders share the large ones.
constexpr std::uint64_t smallest_spread_bytes = 64 << 10;
constexpr std::size_t fewest_writers = 16;
constexpr std::uint64_t bytes_for_a_writer = 256 << 20;

struct UniqueValue {
  std::uint64_t bytes;
  // Each pair is a rank and an index into that rank's replicas.
  std::vector<std::pair<std::size_t, std::size_t>> holders{};
};

using Identity = std::pair<std::uint64_t, std::uint64_t>;
struct Hash {
  std::size_t operator()(const Identity& identity) const noexcept {
    return identity.first ^ identity.second;
  }
};

}  // namespace

std::vector<std::vector<WriteAssignment>> assign_writers(std::span<const RankReplicas> ranks) {
  std::vector<std::vector<WriteAssignment>> assignments(ranks.size());
  std::vector<std::uint64_t> loads;
  std::vector<UniqueValue> values;
  std::unordered_map<Identity, std::size_t, Hash> numbers;
  std::uint64_t most_held = 0;
  for (std::size_t rank = 0; rank < ranks.size(); ++rank) {
    loads.push_back(ranks[rank].other_bytes);
    std::uint64_t held = 0;
    for (const auto& [name, content, bytes] : ranks[rank].shared) {
      const std::size_t number = numbers.try_emplace({name, content}, values.size()).first->second;
      if (number == values.size()) values.push_back({bytes});
      values[number].holders.emplace_back(rank, assignments[rank].size());
      assignments[rank].push_back({static_cast<std::int64_t>(number)});
      held += bytes;
    }
    most_held = std::max(most_held, held);
  }

  // Values with one holder are assigned first. The others follow from the largest down, and each
  // goes to the holder that has the least to write.
  std::ranges::stable_sort(values, std::greater(), [](const UniqueValue& each) {
    return std::pair(each.holders.size() == 1, each.bytes);
  });
  const std::size_t writers = std::max<std::size_t>(fewest_writers, most_held / bytes_for_a_writer);
  for (const auto& [bytes, holders] : values) {
    const auto candidates = std::span(holders).first(
        bytes < smallest_spread_bytes ? 1 : std::min(writers, holders.size()));
    const auto [rank, index] =
        std::ranges::min(candidates, {}, [&](const auto& holder) { return loads[holder.first]; });
    loads[rank] += bytes;
    assignments[rank][index].writes = true;
  }
  return assignments;
}

}  // namespace headrace
