#include "checkpoint/save/dedup.h"

#include <algorithm>
#include <functional>
#include <span>
#include <unordered_map>
#include <utility>

#include "checkpoint/coordinator/serialization.h"

namespace headrace {
namespace {

// Each writer adds files that every reader has to open. So a small value goes to its first holder,
// and only a limited number of holders share the large ones.
constexpr std::uint64_t smallest_spread_bytes = 64 << 10;
constexpr std::size_t fewest_writers = 16;
constexpr std::uint64_t bytes_for_a_writer = 256 << 20;

struct UniqueValue {
  std::uint64_t bytes;
  bool has_several_holders = false;
  bool is_claimed = false;
  // The holders that may write it. Each is a rank and an index into that rank's replicas.
  std::vector<std::pair<std::size_t, std::size_t>> holders{};
};

using Identity = std::pair<std::uint64_t, std::uint64_t>;
struct Hash {
  std::size_t operator()(const Identity& identity) const noexcept {
    return identity.first ^ identity.second;
  }
};

}  // namespace

std::vector<std::string> assign_writers(std::vector<std::string> messages) {
  std::vector<std::vector<WriteAssignment>> assignments(messages.size());
  std::vector<std::uint64_t> loads;
  std::vector<UniqueValue> values;
  std::unordered_map<Identity, std::uint32_t, Hash> numbers;
  std::uint64_t most_held = 0;
  RankReplicas own;
  RankReplicas before;
  for (std::size_t rank = 0; rank < messages.size(); ++rank) {
    std::swap(own, before);
    std::string_view in = messages[rank];
    wire::take(in, own);
    loads.push_back(own.other_bytes);
    std::uint64_t held = 0;
    assignments[rank].resize(own.shared.size());
    for (std::size_t i = 0; i < own.shared.size(); ++i) {
      const auto& [name, content, bytes] = own.shared[i];
      // Most ranks hold what the one before does, which saves the lookup.
      const auto next = static_cast<std::uint32_t>(values.size());
      const std::uint32_t number = i < before.shared.size() && own.shared[i] == before.shared[i]
                                       ? assignments[rank - 1][i].value_id
                                       : numbers.try_emplace({name, content}, next).first->second;
      UniqueValue& value = number == next ? values.emplace_back(bytes) : values[number];
      value.has_several_holders = number != next;
      if (std::ranges::binary_search(own.claimed, i)) {
        if (!std::exchange(value.is_claimed, true)) value.holders.clear();
        value.holders.emplace_back(rank, i);
      } else if (!value.is_claimed && (number == next || bytes >= smallest_spread_bytes)) {
        value.holders.emplace_back(rank, i);
      }
      assignments[rank][i].value_id = number;
      held += bytes;
    }
    most_held = std::max(most_held, held);
  }

  // Values with one holder, or a claim, are assigned first. The others follow from the largest
  // down, and each goes to the holder that has the least to write.
  std::ranges::stable_sort(values, std::greater(), [](const UniqueValue& each) {
    return std::pair(!each.has_several_holders || each.is_claimed, each.bytes);
  });
  const std::size_t writers = std::max<std::size_t>(fewest_writers, most_held / bytes_for_a_writer);
  for (const auto& [bytes, has_several_holders, is_claimed, holders] : values) {
    const auto candidates = std::span(holders).first(std::min(writers, holders.size()));
    const auto [rank, index] =
        std::ranges::min(candidates, {}, [&](const auto& holder) { return loads[holder.first]; });
    loads[rank] += bytes;
    assignments[rank][index].writes = 1;
  }
  for (std::size_t rank = 0; rank < messages.size(); ++rank) {
    messages[rank].clear();
    wire::put(messages[rank], assignments[rank]);
  }
  return messages;
}

}  // namespace headrace
