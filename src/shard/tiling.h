// Computes which indices of a tensor each rank holds, one dimension at a time.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "headrace/mesh.h"

namespace headrace::shard {

// The half-open range of indices [begin, end).
struct Span {
  std::int64_t begin = 0;
  std::int64_t end = 0;

  [[nodiscard]] std::int64_t size() const noexcept { return end - begin; }
};

// Spans in ascending order that are disjoint and not empty. A rank's piece is their concatenation.
using Spans = std::vector<Span>;

constexpr std::int64_t divide_up(std::int64_t value, std::int64_t by) noexcept {
  return (value / by) + (value % by > 0 ? 1 : 0);
}

// Returns chunk `index` of `size` elements that are cut into `parts`, by the rule of `Shard`.
Span chunk(std::int64_t size, std::int64_t parts, std::int64_t index) noexcept;

// One axis of a mesh. Its stride is in units of a rank's row-major position in the mesh.
struct Axis {
  std::int64_t size = 1;
  std::int64_t stride = 0;

  static Axis of(const Mesh& mesh, std::size_t axis);
  [[nodiscard]] std::int64_t index_at(std::int64_t position) const noexcept {
    return position / stride % size;
  }
  bool operator==(const Axis&) const = default;
};

// Cuts what earlier cuts have left of a dimension. If the axis has no stride, it is not an axis of
// the mesh, and every rank takes the chunk `fixed`.
struct Cut {
  Axis axis;
  std::int64_t split_factor = 1;
  std::int64_t fixed = 0;

  [[nodiscard]] bool is_fixed() const noexcept { return axis.stride == 0; }
  bool operator==(const Cut&) const = default;
};

// A span of one dimension that this rank has in common with some ranks of a tiling.
struct Overlap {
  // This is what the axes of this dimension add to the positions of those ranks.
  std::int64_t offset;
  // These indices are relative to this rank's own piece.
  Span local;
};

// A tensor's shape, and how each dimension is cut.
struct Tiling {
  // Throws if a shard names a dimension that the shape does not have.
  Tiling(Dims whole, const Sharding& sharding);
  explicit Tiling(Dims whole);

  [[nodiscard]] Spans spans(std::size_t dim, std::int64_t position) const;
  // Returns the shape of a rank's piece. The piece at position 0 is about the largest, unless a cut
  // is fixed.
  [[nodiscard]] Dims local_shape(std::int64_t position) const;
  // Finds the ranks that hold the indices `own`. Overlaps with the same offset are adjacent, and in
  // ascending order.
  [[nodiscard]] std::vector<Overlap> overlaps(std::size_t dim, const Spans& own) const;

  bool operator==(const Tiling&) const = default;

  Dims shape;
  std::vector<std::vector<Cut>> cuts;
};

}  // namespace headrace::shard
