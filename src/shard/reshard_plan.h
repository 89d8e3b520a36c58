// One rank's part in the copy of one tensor.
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

using Bounds = std::vector<Span>;  // a box of a piece, by dimension

// All that a plan depends on, besides the rank.
struct ReshardSpec {
  DType dtype;
  Dims shape;
  Sharding from;
  Sharding to;
  std::size_t round_bytes;

  // Throws if a shard does not fit the shape, or the copy could not keep the tensor's value.
  void check() const;
  [[nodiscard]] std::uint64_t digest() const noexcept;
  [[nodiscard]] std::string describe() const;
  bool operator==(const ReshardSpec&) const = default;
};

// Ranks of the job that call one collective.
struct Subgroup {
  std::vector<int> ranks;
  Reduction reduction = Reduction::sum;
};

// The whole copy as one collective. A rank that takes no part has an empty circle.
struct SingleCollective {
  explicit SingleCollective(Operation which) : operation(which) {}

  Operation operation;
  Subgroup subgroup;
  // Of a gather or a scatter: how the larger piece is cut, and among whom.
  std::optional<Tiling> parts;
  Axes among;
  std::int64_t first_position = 0;

  [[nodiscard]] Bounds part(std::size_t member) const;
};

// As much of a reduction as fits a round. Each rank of the circles reduces one part of it, and then
// sends that on, so all who get an element get the same bits.
struct ReductionChunk {
  std::vector<Bounds> parts;  // of this rank's piece
  Dims own_shape;
  SendRecvPlan send_recv;
};

// A scalar is planned as a vector of one element.
class ReshardPlan {
 public:
  ReshardPlan(ReshardSpec given, int rank);

  const ReshardSpec spec;
  std::optional<SingleCollective> collective;
  // There is this, or else windows.
  std::optional<SendRecvPlan> send_recv;
  // The reductions of each window. Its parts are row-major over their ranks.
  std::vector<Subgroup> stages;
  // Whether this rank's result is a term that is all zeros.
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
  std::optional<std::int64_t> position_;     // in `from_`
  Axes reduced_;                             // stage by stage
  std::vector<std::vector<Cut>> spreading_;  // gives each rank its part of a piece
  Dims chunk_counts_;                        // by dimension
};

}  // namespace headrace::shard
