#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <vector>

#include "checkpoint/format/manifest.h"
#include "headrace/tensor.h"
#include "transfer/box.h"

namespace headrace {

// The intersection of a stored piece and a target: which bytes of a file to read, and where each
// of them goes. Offsets count from the start of the file's data.
class ReadItem {
 public:
  // Intersects a piece with `target`, which is the box at `origin` of the same tensor. Returns
  // nothing if they have no element in common.
  static std::optional<ReadItem> of(const StoredPiece& piece, const Tensor& target,
                                    const Dims& origin);
  // `stored` has an offset in place of its address. Its elements must not overlap, and their
  // row-major order must be their order in the file.
  ReadItem(std::size_t in_file, const Tensor& dst, Tensor stored);

  std::size_t file;  // its index in the manifest
  Device device;     // of the destination
  Range range;       // the addresses that the destination spans

  // Returns the offset of the item's first byte at or after `offset`, if there is one.
  [[nodiscard]] std::optional<std::uint64_t> next_byte(std::uint64_t offset) const;
  // Appends to `out` the copies that put the item's bytes in place from `data`, which holds the
  // range [begin, end) of the file.
  void unpack(std::uint64_t begin, std::uint64_t end, const std::byte* data,
              std::vector<hr_box>& out) const;

 private:
  // Counts the item's bytes that lie before `offset`.
  [[nodiscard]] std::size_t bytes_before(std::uint64_t offset) const;

  Tensor stored_;  // describes the source, with an offset in place of its address
  Box box_;
};

}  // namespace headrace
