#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "shard/reshard_plan.h"
#include "shard/transport.h"

namespace headrace::shard {

// What a rank is about to do with the others of a group.
struct ReshardSignature {
  struct Item {
    ReshardSpec spec;
    std::string name;
  };

  // Counts the calls among those ranks, so that one left out cannot be taken for the next.
  std::uint64_t number = 0;
  // Through which the data goes.
  Device device{};
  std::vector<Item> items{};
  // Why this rank cannot, if it cannot: what follows its name in a sentence.
  std::string error{};

  // Of the items alone.
  [[nodiscard]] std::uint64_t digest() const;
};

// Blocks until all ranks have come. Unless they have the same intent, and none has a complaint,
// each of them throws a Disagreement.
void check_consistency(const Group& group, const ReshardSignature& signature, Timeout timeout);

}  // namespace headrace::shard
