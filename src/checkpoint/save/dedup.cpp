#include "checkpoint/save/dedup.h"

#include <algorithm>
#include <functional>
#include <unordered_map>
#include <utility>

namespace headrace {
namespace {

// Each writer adds files that every reader has to open, so small things go to their first holder,
// and only so many holders share the large ones.
constexpr std::uint64_t smallest_spread_bytes = 64 << 10;
constexpr std::size_t fewest_writers = 16;
constexpr std::uint64_t bytes_for_a_writer = 256 << 20;

struct Thing {
  std::uint64_t bytes;
  std::vector<std::pair<std::size_t, std::size_t>> holders{};  // a rank, and which of its holdings
};

using Identity = std::pair<std::uint64_t, std::uint64_t>;
struct Hash {
  std::size_t operator()(const Identity& identity) const noexcept {
    return identity.first ^ identity.second;
  }
};

}  // namespace

std::vector<std::vector<Allotment>> allot(std::span<const Holdings> ranks) {
  std::vector<std::vector<Allotment>> allotments(ranks.size());
  std::vector<std::uint64_t> loads;
  std::vector<Thing> things;
  std::unordered_map<Identity, std::size_t, Hash> numbers;
  std::uint64_t most_held = 0;
  for (std::size_t rank = 0; rank < ranks.size(); ++rank) {
    loads.push_back(ranks[rank].other_bytes);
    std::uint64_t held = 0;
    for (const auto& [name, content, bytes] : ranks[rank].shared) {
      const std::size_t number = numbers.try_emplace({name, content}, things.size()).first->second;
      if (number == things.size()) things.push_back({bytes});
      things[number].holders.emplace_back(rank, allotments[rank].size());
      allotments[rank].push_back({static_cast<std::int64_t>(number)});
      held += bytes;
    }
    most_held = std::max(most_held, held);
  }

  // Those with no choice go first, and then the largest, each to the holder with the least to do.
  std::ranges::stable_sort(things, std::greater(), [](const Thing& each) {
    return std::pair(each.holders.size() == 1, each.bytes);
  });
  const std::size_t writers = std::max<std::size_t>(fewest_writers, most_held / bytes_for_a_writer);
  for (const auto& [bytes, holders] : things) {
    const auto candidates = std::span(holders).first(
        bytes < smallest_spread_bytes ? 1 : std::min(writers, holders.size()));
    const auto [rank, index] =
        std::ranges::min(candidates, {}, [&](const auto& holder) { return loads[holder.first]; });
    loads[rank] += bytes;
    allotments[rank][index].writes = true;
  }
  return allotments;
}

}  // namespace headrace
