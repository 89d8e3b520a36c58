// Plans one rank's part in resharding one tensor.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "headrace/engine.h"
#include "headrace/mesh.h"
#include "shard/send_recv_plan.h"

namespace headrace::shard {

// A box within a rank's piece, as one span for each dimension.
using Bounds = std::vector<Span>;

// Everything that a ReshardPlan depends on, other than the rank.
struct ReshardSpec {
  DType dtype;
  Dims shape;
  Sharding from;
  Sharding to;
  std::size_t round_bytes;

  // Throws if a sharding does not fit the shape, or if the copy would change the tensor's value.
  void check() const;
  [[nodiscard]] std::uint64_t digest() const noexcept;
  [[nodiscard]] std::string describe() const;
  bool operator==(const ReshardSpec&) const = default;
};

// The ranks of the job that call one collective together.
struct Subgroup {
  std::vector<int> ranks;
  Reduction reduction = Reduction::sum;
};

// Describes a reshard that is exactly one collective. The subgroup is empty on a rank that takes no
// part.
struct SingleCollective {
  explicit SingleCollective(Operation which) : operation(which) {}

  Operation operation;
  Subgroup subgroup;
  // For an all-gather or a reduce-scatter, these say how the larger piece is cut, and along which
  // axes.
  std::optional<Tiling> parts;
  Axes among;
  std::int64_t first_position = 0;

  [[nodiscard]] Bounds part(std::size_t member) const;
};

// As much of a reduction as fits in one round. Each rank of the subgroups reduces one part of the
// chunk and then sends it on, so every rank that gets an element gets the same bits.
struct ReductionChunk {
  // These are boxes of this rank's piece, one for each rank that reduces.
  std::vector<Bounds> parts;
  Dims own_shape;
  SendRecvPlan send_recv;
};

// The collectives and transfers by which one rank reshards one tensor. A scalar is planned as a
// vector of one element.
class ReshardPlan {
 public:
  ReshardPlan(ReshardSpec given, int rank);

  const ReshardSpec spec;
  // This is set if one collective can do the whole reshard.
  std::optional<SingleCollective> collective;
  // This is set if nothing is reduced. A reduction uses `collective` or else reduction chunks.
  std::optional<SendRecvPlan> send_recv;
  // Each chunk is reduced over these subgroups in turn. Its parts are in row-major order of their
  // ranks.
  std::vector<Subgroup> stages;
  // This is true if this rank's result is a term that is all zeros.
  bool is_zero_filled = false;

  [[nodiscard]] std::int64_t chunk_count() const noexcept;
  [[nodiscard]] ReductionChunk reduction_chunk(std::int64_t index) const;

  [[nodiscard]] std::string describe() const;
  [[nodiscard]] std::size_t footprint() const noexcept;

 private:
  void find_copy_collective();
  void find_reduction_collective();
  void find_gather_or_scatter(Operation operation, const Distribution& coarse,
                              const Distribution& fine);
  void cut_into_chunks();
  [[nodiscard]] std::vector<int> ranks_along(const Axes& axes) const;

  int rank_;
  Distribution from_;
  Distribution to_;
  // This is the rank's position in the mesh of `from_`.
  std::optional<std::int64_t> position_;
  // The reduced axes are in the order of `stages`.
  Axes reduced_;
  // These cuts give each rank the part of a piece that it reduces.
  std::vector<std::vector<Cut>> spreading_;
  // This is the number of chunks along each dimension.
  Dims chunk_counts_;
};

}  // namespace headrace::shard
