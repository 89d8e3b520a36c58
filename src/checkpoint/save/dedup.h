// Decides which rank writes each value that several ranks hold.
#pragma once

#include <cstdint>
#include <string>
#include <tuple>
#include <vector>

namespace headrace {

// Identifies a tensor or an attached file that other ranks may hold too. Replicas with the same
// name and content are one unique value.
struct ReplicaId {
  // A digest of the name, dtype and shape, and of the position within the whole tensor.
  std::uint64_t name = 0;
  std::uint64_t content = 0;
  std::uint64_t bytes = 0;

  friend bool operator==(const ReplicaId&, const ReplicaId&) = default;
};

struct RankReplicas {
  std::uint64_t other_bytes = 0;  // The bytes that only this rank can write.
  std::vector<ReplicaId> shared;
  // The indices, in rising order, of those that this rank wrote or reused in the last incremental
  // save. They stay with it, since only it can reuse them.
  std::vector<std::uint32_t> claimed{};

  static auto fields(auto& self) { return std::tie(self.other_bytes, self.shared, self.claimed); }
};

struct WriteAssignment {
  // The number of the unique value, which is the same on all ranks that hold it.
  std::uint32_t value_id = 0;
  // This is 1 on exactly one of those ranks. It is a word, so that the struct has no padding.
  std::uint32_t writes = 0;
};

// Takes each rank's encoded RankReplicas. Returns, for each rank, the encoded list of one
// assignment for each of its replicas.
std::vector<std::string> assign_writers(std::vector<std::string> messages);

}  // namespace headrace
