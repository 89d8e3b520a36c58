// Boxes, the strided copies to which every transfer is reduced.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "headrace/backend.h"
#include "headrace/tensor.h"

namespace headrace {

// Describes a copy between two strided layouts of one shape, with as few axes as possible. Its
// bytes are numbered in a fixed order, so any range of them can be copied separately. That is how a
// copy is split into chunks, blocks or file ranges.
class Box {
 public:
  // Returns the copy from `src` to `dst`, with bytes in the order of the destination's addresses.
  static Box between(const Tensor& dst, const Tensor& src);
  // These copy to or from the part of `whole` that has the shape of `piece` and starts at byte
  // `offset`. Their bytes are ordered as in `between`.
  static Box into(const Tensor& whole, std::int64_t offset, const Tensor& piece);
  static Box out_of(const Tensor& whole, std::int64_t offset, const Tensor& piece);
  // These number the bytes in row-major order, as a file stores them, for `pack` and `unpack`.
  static Box row_major(const Tensor& tensor) { return row_by_row(tensor, tensor); }
  static Box row_by_row(const Tensor& dst, const Tensor& src);

  [[nodiscard]] std::size_t bytes() const noexcept { return bytes_; }
  // Returns the number of bytes in a row that are contiguous at both ends.
  [[nodiscard]] std::size_t run() const noexcept { return run_; }

  // Appends to `out` the back-end copies that move bytes [begin, end) of this box.
  void lower(std::size_t begin, std::size_t end, std::vector<hr_box>& out) const;
  // These work as `lower` does, but `pack` copies from the source to contiguous memory, and
  // `unpack` from contiguous memory to the destination.
  void pack(std::size_t begin, std::size_t end, std::byte* to, std::vector<hr_box>& out) const;
  void unpack(std::size_t begin, std::size_t end, const std::byte* from,
              std::vector<hr_box>& out) const;

  struct Axis {
    std::uint64_t extent;
    std::int64_t dst;
    std::int64_t src;
  };

 private:
  Box(std::uintptr_t dst, const Dims& dst_strides, std::uintptr_t src, const Dims& src_strides,
      const Tensor& like, bool follow_dst);

  // Returns this box with contiguous strides for either the source or the destination.
  [[nodiscard]] Box with_dense(std::int64_t Axis::* stride) const;

  std::uintptr_t dst_;
  std::uintptr_t src_;
  std::size_t bytes_;
  std::size_t run_;
  std::vector<Axis> axes_;  // The outermost axis is first.
};

// These return the bounds of the memory that a back-end copy writes and reads.
Range dst_range(const hr_box& box) noexcept;
Range src_range(const hr_box& box) noexcept;

}  // namespace headrace
