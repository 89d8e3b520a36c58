// Decides which rank sends which box to which. Each rank computes its own part without
// communication, and the parts match.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <vector>

#include "shard/tiling.h"

namespace headrace::shard {

// A subset of the axes of a mesh. The ranks along them are indexed in row-major order.
struct Axes : std::vector<Axis> {
  [[nodiscard]] std::int64_t count() const noexcept;
  [[nodiscard]] std::int64_t index_at(std::int64_t position) const noexcept;
  // Returns what this index adds to a rank's position in the mesh.
  [[nodiscard]] std::int64_t offset_of(std::int64_t index) const noexcept;
};

// Describes where a tensor's elements are, before or after a copy. The lists hold the mesh axes
// that do not shard the tensor.
struct Distribution {
  Mesh mesh;
  Tiling tiling;
  // The ranks along these axes hold replicas.
  Axes copies{};
  // These axes are Partial both before and after the copy. The nth term along them goes to the nth
  // rank on the other side.
  Axes terms{};
  // Only the first rank along these axes gets the elements, and the others get zeros.
  Axes zero_filled{};

  // Returns the axes that shard the tensor.
  [[nodiscard]] Axes cutting() const;
};

// A part of a box of this rank's piece that is sent to or received from `peer`. The peer may be
// this rank itself.
struct Transfer {
  int peer;
  std::span<const Span> box;
  // This range counts the box's elements in row-major order.
  Span elements;
};

// Lists the transfers that one rank sends and receives to go from one distribution to another.
class SendRecvPlan {
 public:
  SendRecvPlan(Distribution from, Distribution to, std::size_t element_bytes, int rank);

  // Returns true if no rank needs data from another. The answer is the same on all ranks.
  [[nodiscard]] bool is_local() const noexcept { return is_local_; }
  // Returns about the most bytes that any rank sends or receives. The answer is the same on all
  // ranks.
  [[nodiscard]] std::size_t load() const noexcept { return load_; }

  // These visit this rank's transfers. A sender and its receiver visit the transfers between them
  // in the same order. `rotation` shifts the choice among replicas, so that the small tensors of a
  // call do not all come from one replica.
  using Visit = std::function<void(const Transfer&)>;
  void each_send(std::int64_t rotation, const Visit& visit) const;
  void each_receive(std::int64_t rotation, const Visit& visit) const;

  // Returns the bytes of memory that the plan's lists take.
  [[nodiscard]] std::size_t footprint() const noexcept;

 private:
  // There is one list for each dimension.
  using Overlaps = std::vector<std::vector<Overlap>>;

  // The replicas that send a box to one receiver. There are `ways` of them, starting at `first` and
  // wrapping around.
  struct Senders {
    std::int64_t first = 0;
    std::int64_t ways = 1;
  };
  [[nodiscard]] Senders senders_to(std::int64_t position, std::int64_t elements,
                                   std::int64_t rotation) const;

  Distribution from_;
  Distribution to_;
  // These are the axes of `to_` that are not zero-filled, with the replica axes last.
  Axes receivers_;
  std::int64_t replicas_;
  std::int64_t max_ways_;
  std::int64_t min_shared_;
  bool is_local_;
  std::size_t load_;

  // These are this rank's positions in the two meshes.
  std::optional<std::int64_t> as_sender_;
  std::optional<std::int64_t> as_receiver_;
  Overlaps sent_;
  Overlaps received_;
};

// Returns the cuts that `fine` makes in addition to those of `coarse`. It returns nothing unless
// each rank's piece of `fine` lies within its piece of `coarse`.
std::optional<std::vector<std::vector<Cut>>> further_cuts(const Distribution& coarse,
                                                          const Distribution& fine);

std::int64_t elements_in(const Dims& shape) noexcept;

}  // namespace headrace::shard
