// Decides which rank writes each value that several ranks hold.
#pragma once

#include <cstdint>
#include <span>
#include <tuple>
#include <vector>

namespace headrace {

// Identifies a tensor or an attached file that other ranks may hold too. ReplicaSet with the same
// name and content are one unique value.
struct ReplicaId {
  // A digest of the name, dtype and shape, and of the position within the whole tensor.
  std::uint64_t name = 0;
  std::uint64_t content = 0;
  std::uint64_t bytes = 0;

  static auto fields(auto& self) { return std::tie(self.name, self.content, self.bytes); }
};

struct RankReplicas {
  std::uint64_t other_bytes = 0;  // The bytes that only this rank can write.
  std::vector<ReplicaId> shared;

  static auto fields(auto& self) { return std::tie(self.other_bytes, self.shared); }
};

struct WriteAssignment {
  // The number of the unique value, which is the same on all ranks that hold it.
  std::int64_t value_id = 0;
  // This is true on exactly one of those ranks.
  bool writes = false;

  static auto fields(auto& self) { return std::tie(self.value_id, self.writes); }
};

// Returns, for each rank, one assignment for each of that rank's replicas.
std::vector<std::vector<WriteAssignment>> assign_writers(std::span<const RankReplicas> ranks);

}  // namespace headrace
