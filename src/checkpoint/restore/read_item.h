#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <vector>

#include "checkpoint/manifest.h"
#include "headrace/tensor.h"
#include "transfer/box.h"

namespace headrace {

// The part of a stored piece that a target wants, and where it goes.
class Excerpt {
 public:
  // `target` is the box at `origin` of the piece's tensor. None if the two do not meet.
  static std::optional<Excerpt> of(const StoredPiece& piece, const Tensor& target,
                                   const Dims& origin);

  std::size_t file;
  Device device;
  Range range;  // of the destination

  // The offset in the file's data of its first byte at or after `offset`, if there is one.
  [[nodiscard]] std::optional<std::uint64_t> next_byte(std::uint64_t offset) const;
  // Adds the copies out of `data`, which holds bytes [begin, end) of the file's data.
  void unpack(std::uint64_t begin, std::uint64_t end, const std::byte* data,
              std::vector<hr_box>& out) const;

 private:
  Excerpt(std::size_t in_file, const Tensor& dst, Tensor stored);

  // How many of its bytes lie before `offset`.
  [[nodiscard]] std::size_t bytes_before(std::uint64_t offset) const;

  Tensor stored_;  // its address is an offset in the file's data
  Box box_;
};

}  // namespace headrace
