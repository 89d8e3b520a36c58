// Meshes and shardings, which say which elements of a tensor each rank holds. Nothing here needs a
// group.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "headrace/reduction.h"
#include "headrace/tensor.h"

namespace headrace {

// An N-dimensional array of distinct ranks of the job, in any order. Copies of a Mesh are cheap,
// and share their state.
class Mesh {
 public:
  // Makes a mesh with one axis.
  explicit Mesh(const std::vector<int>& ranks);
  // Makes a mesh of this shape, with `ranks` in row-major order.
  Mesh(Dims shape, std::vector<int> ranks);

  [[nodiscard]] const Dims& shape() const noexcept;
  [[nodiscard]] const std::vector<int>& ranks() const noexcept;
  // Returns the index of `rank` in `ranks()`, or nothing if it is not in the mesh.
  [[nodiscard]] std::optional<std::int64_t> position_of(int rank) const;

  // Returns a hash that is the same for equal meshes, in every process.
  [[nodiscard]] std::uint64_t digest() const noexcept;
  [[nodiscard]] std::string describe() const;
  bool operator==(const Mesh& other) const noexcept;

 private:
  struct State;
  std::shared_ptr<const State> state_;
};

// The ranks along a mesh axis hold the same elements.
struct Replicate {
  bool operator==(const Replicate&) const = default;
};

// The ranks along a mesh axis each hold one chunk of a dimension. The chunk size is the dimension's
// size divided by the number of ranks, rounded up, so the last chunks may be short or empty.
struct Shard {
  // A negative dimension counts from the end.
  int dim = 0;
  // If this is above 1, the dimension is first cut into this many parts, and a rank holds its chunk
  // of each part.
  std::int64_t split_factor = 1;

  bool operator==(const Shard&) const = default;
};

// The ranks along a mesh axis each hold one term, and the tensor is the reduction of those terms.
struct Partial {
  Reduction reduction = Reduction::sum;

  bool operator==(const Partial&) const = default;
};

using Placement = std::variant<Replicate, Shard, Partial>;

// A box of the whole tensor, and where it lies in a rank's piece.
struct Region {
  Dims origin;
  Dims local_origin;
  Dims extent;

  bool operator==(const Region&) const = default;
};

// A mesh, with a placement for each of its axes.
class Sharding {
 public:
  // The axes shard the tensor from first to last. The exception is a split factor that equals the
  // size of later axes on the same dimension. Those axes then shard first, as tensor parallelism
  // does under FSDP.
  Sharding(Mesh mesh, std::vector<Placement> placements);
  // The axes shard the tensor in this order, which must list each axis once. Split factors do not
  // affect the order.
  Sharding(Mesh mesh, std::vector<Placement> placements, const std::vector<std::size_t>& order);

  [[nodiscard]] const Mesh& mesh() const noexcept { return mesh_; }
  [[nodiscard]] const std::vector<Placement>& placements() const noexcept { return placements_; }

  // Returns the shape of a rank's piece, which is {0} for a rank outside the mesh.
  [[nodiscard]] Dims local_shape(const Dims& shape, int rank) const;
  // Returns the fewest boxes that make up a rank's piece. None of them is empty.
  [[nodiscard]] std::vector<Region> regions(const Dims& shape, int rank) const;
  // Returns the number of ranks that hold each piece.
  [[nodiscard]] std::int64_t replicas() const noexcept;

  struct Step {
    std::size_t axis;
    Shard shard;

    bool operator==(const Step&) const = default;
  };
  // Returns the axes that shard the tensor, in the order in which they do. Split factors that only
  // expressed that order are removed.
  [[nodiscard]] const std::vector<Step>& steps() const noexcept { return steps_; }

  [[nodiscard]] std::uint64_t digest() const noexcept;
  // Returns text such as "(Shard(0), Replicate) on [[0, 1], [2, 3]]".
  [[nodiscard]] std::string describe() const;
  bool operator==(const Sharding&) const = default;

 private:
  void check_placements() const;
  void cut_in(const std::vector<std::size_t>& order);

  Mesh mesh_;
  std::vector<Placement> placements_;
  std::vector<Step> steps_;
};

}  // namespace headrace
