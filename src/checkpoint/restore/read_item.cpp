#include "checkpoint/restore/read_item.h"

#include <algorithm>
#include <span>
#include <utility>

#include "simd/kernels.h"

namespace headrace {
namespace {

std::uint64_t offset_of(const void* address) { return reinterpret_cast<std::uintptr_t>(address); }

}  // namespace

std::optional<ReadItem> ReadItem::of(const StoredPiece& piece, DType dtype, const Tensor& target,
                                     const Dims& origin) {
  const auto begin = [&](std::size_t axis) { return std::max(piece.origin[axis], origin[axis]); };
  const auto end = [&](std::size_t axis) {
    return std::min(piece.origin[axis] + piece.shape[axis], origin[axis] + target.shape[axis]);
  };
  for (std::size_t axis = 0; axis < origin.size(); ++axis) {
    if (begin(axis) >= end(axis)) return std::nullopt;
  }
  Tensor dst = target;
  Tensor stored = Tensor::over(nullptr, dtype, piece.shape);
  std::uint64_t offset = piece.offset;
  for (std::size_t axis = 0; axis < origin.size(); ++axis) {
    dst.data =
        static_cast<std::byte*>(dst.data) + ((begin(axis) - origin[axis]) * dst.strides[axis]);
    offset += static_cast<std::uint64_t>((begin(axis) - piece.origin[axis]) * stored.strides[axis]);
    stored.shape[axis] = dst.shape[axis] = end(axis) - begin(axis);
  }
  stored.data = reinterpret_cast<void*>(offset);
  return ReadItem(piece.file, dst, std::move(stored));
}

ReadItem::ReadItem(std::size_t in_file, const Tensor& dst, Tensor stored)
    : file(in_file),
      device(dst.device),
      range(dst.range()),
      stored_(std::move(stored)),
      box_(Box::row_by_row(dst.dtype == stored_.dtype ? dst : stored_, stored_)),
      dst_(static_cast<std::byte*>(dst.data)),
      dst_dtype_(dst.dtype),
      is_readable_(!is_cast() ||
                   (device.is_host() && dst.is_row_major() && stored_.is_row_major() &&
                    offset_of(stored_.data) % size_of(stored_.dtype) == 0)) {}

std::size_t ReadItem::bytes_before(std::uint64_t offset) const {
  if (offset <= offset_of(stored_.data)) return 0;
  std::uint64_t ahead = offset - offset_of(stored_.data);
  std::size_t counted = 0;
  std::size_t bytes = box_.bytes();  // the size of the slice that contains `offset`
  for (std::size_t axis = 0; axis < stored_.shape.size(); ++axis) {
    const auto extent = static_cast<std::uint64_t>(stored_.shape[axis]);
    const auto stride = static_cast<std::uint64_t>(stored_.strides[axis]);
    if (ahead / stride >= extent) return counted + bytes;
    bytes /= extent;
    counted += ahead / stride * bytes;
    ahead %= stride;
  }
  return counted + std::min<std::uint64_t>(ahead, bytes);
}

std::optional<std::uint64_t> ReadItem::next_byte(std::uint64_t offset) const {
  const std::size_t before = bytes_before(offset);
  if (before == box_.bytes()) return std::nullopt;
  if (stored_.is_row_major()) return offset_of(stored_.data) + before;
  std::vector<hr_box> one;
  box_.lower(before, before + 1, one);
  return offset_of(one.front().src);
}

void ReadItem::unpack(std::uint64_t begin, std::uint64_t end, const std::byte* data,
                      std::vector<hr_box>& out) const {
  const std::size_t first = out.size();
  box_.lower(bytes_before(begin), bytes_before(end), out);
  for (hr_box& box : std::span(out).subspan(first)) box.src = data + (offset_of(box.src) - begin);
}

void ReadItem::cast(std::uint64_t begin, std::uint64_t end, const std::byte* data) const {
  const std::size_t width = size_of(stored_.dtype);
  const std::size_t first = bytes_before(begin);
  simd::kernels().cast(dst_ + (first / width * size_of(dst_dtype_)), dst_dtype_,
                       data + (offset_of(stored_.data) + first - begin), stored_.dtype,
                       (bytes_before(end) - first) / width);
}

bool take_items(std::vector<ReadItem>& items, ItemsByFile& by_file) {
  const bool are_readable = std::ranges::all_of(items, &ReadItem::is_readable);
  for (std::size_t i = 0; are_readable && i < items.size(); ++i)
    by_file[items[i].file].push_back(std::move(items[i]));
  items.clear();
  return are_readable;
}

}  // namespace headrace
