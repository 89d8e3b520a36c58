// Random hr_box batches, and the plainest way to carry one out.
#pragma once

#include <algorithm>
#include <array>
#include <cstring>
#include <numeric>

#include "headrace/backend.h"
#include "support/support.h"

namespace headrace::test {

// A box whose ends are offsets, so that it can be laid over any two buffers.
struct PlannedBox {
  hr_box shape{};
  std::int64_t dst = 0;
  std::int64_t src = 0;

  [[nodiscard]] hr_box over(std::byte* dst_base, const std::byte* src_base) const {
    hr_box box = shape;
    box.dst = dst_base + dst;
    box.src = src_base + src;
    return box;
  }
};

// Boxes of every rank, with permuted, negative, zero and unaligned strides, and disjoint ends.
class Batch {
 public:
  Batch(Random& random, std::size_t count) {
    constexpr auto runs = std::to_array<std::uint64_t>({1, 2, 3, 4, 8, 16, 31, 64, 200, 1100});
    for (std::size_t i = 0; i < count; ++i) {
      PlannedBox& box = boxes_.emplace_back();
      hr_box& shape = box.shape;
      shape.run = runs[random.below(runs.size())];
      shape.rank = random.below(HR_BOX_AXES + 1);
      const std::size_t longest = shape.rank <= 2 && shape.run <= 16 ? 70 : 3;
      for (std::uint64_t axis = 0; axis < shape.rank; ++axis) {
        shape.extent[axis] = 1 + random.below(longest);
      }
      box.dst = place(random, shape, shape.dst_stride, false, dst_bytes_);
      box.src = place(random, shape, shape.src_stride, true, src_bytes_);
    }
  }

  [[nodiscard]] std::size_t dst_bytes() const { return static_cast<std::size_t>(dst_bytes_); }
  [[nodiscard]] std::size_t src_bytes() const { return static_cast<std::size_t>(src_bytes_); }

  [[nodiscard]] std::vector<hr_box> over(std::byte* dst, const std::byte* src) const {
    std::vector<hr_box> result;
    result.reserve(boxes_.size());
    for (const PlannedBox& box : boxes_) result.push_back(box.over(dst, src));
    return result;
  }

 private:
  // Sets the strides of one end, moves `used` past it, and gives its origin.
  static std::int64_t place(Random& random, const hr_box& box, std::int64_t* strides,
                            bool may_repeat, std::int64_t& used) {
    const bool aligned = random.one_in(2);
    std::int64_t origin = aligned ? (used + 15) / 16 * 16 : used + random.between(0, 16);
    std::vector<std::size_t> order(box.rank);
    std::iota(order.begin(), order.end(), 0);
    std::ranges::shuffle(order, random.engine());
    const std::int64_t start = origin;
    auto span = static_cast<std::int64_t>(box.run);
    for (const std::size_t axis : order) {
      if (may_repeat && random.one_in(6)) continue;
      const std::int64_t stride = span + (aligned ? 0 : random.between(0, 3));
      const std::int64_t reach = stride * static_cast<std::int64_t>(box.extent[axis] - 1);
      strides[axis] = random.one_in(4) ? -stride : stride;
      if (strides[axis] < 0) origin += reach;
      span += reach;
    }
    used = start + span;
    return origin;
  }

  std::vector<PlannedBox> boxes_;
  std::int64_t dst_bytes_ = 0;
  std::int64_t src_bytes_ = 0;
};

inline void copy_naively(std::span<const hr_box> boxes) {
  for (const hr_box& box : boxes) {
    std::uint64_t points = 1;
    for (const std::uint64_t extent : std::span(box.extent, box.rank)) points *= extent;
    for (std::uint64_t point = 0; point < points; ++point) {
      std::int64_t dst = 0;
      std::int64_t src = 0;
      for (std::uint64_t axis = 0, rest = point; axis < box.rank; rest /= box.extent[axis++]) {
        const auto index = static_cast<std::int64_t>(rest % box.extent[axis]);
        dst += index * box.dst_stride[axis];
        src += index * box.src_stride[axis];
      }
      std::memcpy(static_cast<std::byte*>(box.dst) + dst,
                  static_cast<const std::byte*>(box.src) + src, box.run);
    }
  }
}

inline std::uint64_t fingerprint_naively(std::span<const std::byte> bytes,
                                         std::uint64_t first_word = 0) {
  std::uint64_t sum = 0;
  for (std::size_t at = 0; at + sizeof sum <= bytes.size(); at += sizeof sum) {
    std::uint64_t word = 0;
    std::memcpy(&word, &bytes[at], sizeof word);
    sum += hr_fingerprint_term(word, first_word + (at / sizeof sum));
  }
  return sum;
}

// Follows the definition of hr_hash word for word.
inline std::pair<std::uint64_t, std::uint64_t> hash_naively(std::span<const std::byte> bytes) {
  const std::size_t blocks = (bytes.size() + HR_HASH_BLOCK_BYTES - 1) / HR_HASH_BLOCK_BYTES;
  std::vector<std::uint64_t> words(blocks * HR_HASH_BLOCK_BYTES / sizeof(std::uint64_t));
  std::ranges::copy(bytes, reinterpret_cast<std::byte*>(words.data()));
  std::pair<std::uint64_t, std::uint64_t> hash;
  for (std::size_t term = 0; term < 2 * blocks * HR_HASH_COLUMNS; ++term) {
    const std::size_t block = term / 2 / HR_HASH_COLUMNS;
    const auto sum = [&](std::size_t j) {
      std::uint64_t total = 0;
      for (std::size_t row = 0; row < HR_HASH_ROWS; ++row) {
        const std::size_t column =
            (((block * HR_HASH_ROWS) + row) * HR_HASH_COLUMNS) + (term / 2 % HR_HASH_COLUMNS);
        for (std::size_t w = 0; w < 2; ++w)
          total += hr_hash_product(words[(2 * column) + w], hr_hash_key((2 * (row + j)) + w));
      }
      return total;
    };
    const hr_hash mixed = hr_hash_term(sum(term % 2 * 2), sum((term % 2 * 2) + 1), term);
    hash.first += mixed.low;
    hash.second += mixed.high;
  }
  return hash;
}

}  // namespace headrace::test
