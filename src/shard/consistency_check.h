// Checks that all ranks are making the same resharding call, before any of them moves data.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "shard/reshard_plan.h"
#include "shard/transport.h"

namespace headrace::shard {

// Describes one rank's call, for comparison with the other ranks of its group.
struct ReshardSignature {
  struct Item {
    ReshardSpec spec;
    std::string name;
  };

  // This numbers the calls among these ranks, so that a skipped call is not mistaken for the next
  // one.
  std::uint64_t number = 0;
  // The data passes through this device.
  Device device{};
  std::vector<Item> items{};
  // If this rank cannot make the call, this says why. The text follows the rank's name in a
  // sentence.
  std::string error{};

  // Returns a digest of the items only.
  [[nodiscard]] std::uint64_t digest() const;
};

// Blocks until all ranks have called it. Every rank throws if the signatures differ, or if any of
// them holds an error.
void check_consistency(const Group& group, const ReshardSignature& signature, Timeout timeout);

}  // namespace headrace::shard
