#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <utility>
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
  // nothing if they have no element in common. The piece's elements are of type `dtype`.
  static std::optional<ReadItem> of(const StoredPiece& piece, DType dtype, const Tensor& target,
                                    const Dims& origin);
  // `stored` has an offset in place of its address. Its elements must not overlap, and their
  // row-major order must be their order in the file.
  ReadItem(std::size_t in_file, const Tensor& dst, Tensor stored);

  std::size_t file;  // its index in the manifest
  Device device;     // of the destination
  Range range;       // the addresses that the destination spans

  // Returns whether the destination has another dtype, so that `cast` takes the place of `unpack`.
  [[nodiscard]] bool is_cast() const noexcept { return dst_dtype_ != stored_.dtype; }
  // Returns false for a cast that the reader cannot make as it reads. That takes elements that are
  // contiguous at both ends, are aligned in the file, and go to the host.
  [[nodiscard]] bool is_readable() const noexcept { return is_readable_; }

  // Returns the offset of the item's first byte at or after `offset`, if there is one.
  [[nodiscard]] std::optional<std::uint64_t> next_byte(std::uint64_t offset) const;
  // Appends to `out` the copies that put the item's bytes in place from `data`, which holds the
  // range [begin, end) of the file.
  void unpack(std::uint64_t begin, std::uint64_t end, const std::byte* data,
              std::vector<hr_box>& out) const;
  // Converts the item's elements that are in `data` into their place.
  void cast(std::uint64_t begin, std::uint64_t end, const std::byte* data) const;

 private:
  // Counts the item's bytes that lie before `offset`.
  [[nodiscard]] std::size_t bytes_before(std::uint64_t offset) const;

  Tensor stored_;  // describes the source, with an offset in place of its address
  Box box_;
  std::byte* dst_;
  DType dst_dtype_;
  bool is_readable_;
};

using ItemsByFile = std::map<std::size_t, std::vector<ReadItem>>;
// Chunks, each as the index of its file and its offset.
using ChunkSet = std::set<std::pair<std::size_t, std::uint64_t>>;

// Empties `items`, which are those of one target. If all of them are readable, it moves them to
// `by_file` and returns true.
bool take_items(std::vector<ReadItem>& items, ItemsByFile& by_file);

}  // namespace headrace
