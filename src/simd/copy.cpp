// Copies boxes. This file is compiled once for each instruction set, under the rule at the top of
// kernels.cpp.
#include "simd/kernels.h"
#include "simd/transpose.h"

namespace headrace::simd {
namespace {

// Shorter runs go through the cache, since the partial lines at their ends cost more than bypassing
// it saves.
constexpr std::size_t shortest_streamed_run = 1024;
// Two streams that are closer than half of this are slower than one.
constexpr std::size_t shortest_halved_run = 256 << 10;
// A loop of fewer steps than this costs more than its moves, so it should not be the innermost.
constexpr std::int64_t shortest_inner_loop = 12;
// A transpose that has no vector kernel is moved in squares of this side, to reuse its cache lines.
constexpr std::int64_t square_side = 32;
// If one axis is too short for the inner loop, the other is cut to this length for the same reason.
constexpr std::int64_t strip_length = 256;

struct Axis {
  std::int64_t extent = 1;
  std::int64_t dst = 0;
  std::int64_t src = 0;
};

std::int64_t magnitude(std::int64_t stride) { return stride < 0 ? -stride : stride; }

// Calls move(dst, src) at each point of `count` axes.
template <typename Move>
void walk(const Axis* axes, std::size_t count, std::byte* dst, const std::byte* src,
          const Move& move) {
  if (count == 0) return move(dst, src);
  const Axis axis = *axes;
  for (std::int64_t i = 0; i < axis.extent; ++i) {
    if (count == 1) {
      move(dst + (i * axis.dst), src + (i * axis.src));
    } else {
      walk(axes + 1, count - 1, dst + (i * axis.dst), src + (i * axis.src), move);
    }
  }
}

// Moves a run of `run` bytes at each point of one axis.
using MoveLine = void (*)(std::byte* dst, const std::byte* src, Axis axis, std::size_t run);

// The compiler vectorizes this, since it knows both strides.
template <std::size_t size, int step>
void gather_line(std::byte* __restrict dst, const std::byte* __restrict src, std::int64_t count) {
  constexpr auto bytes = static_cast<std::int64_t>(size);
  for (std::int64_t i = 0; i < count; ++i) {
    std::memcpy(dst + (i * bytes), src + (i * step * bytes), size);
  }
}

template <std::size_t size>
void move_elements(std::byte* dst, const std::byte* src, Axis axis, std::size_t /*run*/) {
  constexpr auto bytes = static_cast<std::int64_t>(size);
  if (size <= sizeof(std::uint64_t) && axis.dst == bytes) {
    if (axis.src == -bytes) return gather_line<size, -1>(dst, src, axis.extent);
    if (axis.src == 0) return gather_line<size, 0>(dst, src, axis.extent);
    if (axis.src == 2 * bytes) return gather_line<size, 2>(dst, src, axis.extent);
    if (axis.src == 3 * bytes) return gather_line<size, 3>(dst, src, axis.extent);
    if (axis.src == 4 * bytes) return gather_line<size, 4>(dst, src, axis.extent);
  }
#pragma GCC unroll 4
  for (std::int64_t i = 0; i < axis.extent; ++i) {
    std::memcpy(dst + (i * axis.dst), src + (i * axis.src), size);
  }
}

// Moves runs of `size` to `2 * size` bytes, each as two parts that overlap.
template <std::size_t size>
void move_pairs(std::byte* dst, const std::byte* src, Axis axis, std::size_t run) {
#pragma GCC unroll 2
  for (std::int64_t i = 0; i < axis.extent; ++i) {
    std::memcpy(dst + (i * axis.dst), src + (i * axis.src), size);
    std::memcpy(dst + (i * axis.dst) + run - size, src + (i * axis.src) + run - size, size);
  }
}

void move_runs(std::byte* dst, const std::byte* src, Axis axis, std::size_t run) {
  for (std::int64_t i = 0; i < axis.extent; ++i) {
    std::memcpy(dst + (i * axis.dst), src + (i * axis.src), run);
  }
}

// Streams the two halves of a long run in turns, which keeps more loads in flight than one does.
void stream_halves(std::byte* dst, const std::byte* src, std::size_t run) {
  const std::size_t head = bytes_to_line(dst);
  const std::size_t half = (run - head) / (2 * line_bytes) * line_bytes;
  std::memcpy(dst, src, head);
  for (std::size_t at = head; at < head + half; at += line_bytes) {
    stream_lines<false, Prefetch::none>(dst + at, src + at, line_bytes, nullptr);
    stream_lines<false, Prefetch::none>(dst + at + half, src + at + half, line_bytes, nullptr);
  }
  const std::size_t done = head + (2 * half);
  std::memcpy(dst + done, src + done, run - done);
}

void stream_runs(std::byte* dst, const std::byte* src, Axis axis, std::size_t run) {
#ifdef __x86_64__
  // AMD's own prefetcher follows a long run, and prefetching as well costs a tenth of the speed.
  const bool prefetches = run < 16 * prefetch_bytes || !__builtin_cpu_is("amd");
#else
  const bool prefetches = true;
#endif
  auto* stream = prefetches ? stream_run<Prefetch::keep> : stream_run<Prefetch::none>;
  if (!prefetches && run >= shortest_halved_run) stream = stream_halves;
  for (std::int64_t i = 0; i < axis.extent; ++i) {
    stream(dst + (i * axis.dst), src + (i * axis.src), run);
  }
}

template <std::size_t size = 1>
MoveLine mover_of_short(std::size_t run) {
  if (run == size) return move_elements<size>;
  if (run < 2 * size) return move_pairs<size>;
  if constexpr (size < line_bytes) return mover_of_short<2 * size>(run);
  return move_runs;
}

using Transpose = void (*)(Matrix, bool bypass_cache);

template <typename Element, std::size_t size = sizeof(Element)>
Transpose widest_transpose(std::size_t dst_row_bytes) {
  return dst_row_bytes >= sizeof(Vector) ? Transposer<Element, size, sizeof(Vector)>::run
                                         : Transposer<Element, size, lane_bytes>::run;
}

// Returns the vector kernel for a plane, or null if it has none.
Transpose transpose_for(std::size_t run, const Axis& along_dst, const Axis& along_src) {
  const auto bytes = static_cast<std::int64_t>(run);
  const std::size_t dst_row_bytes = static_cast<std::size_t>(along_dst.extent) * run;
  const std::size_t src_row_bytes = static_cast<std::size_t>(along_src.extent) * run;
  if (along_dst.dst != bytes || along_src.src != bytes) return nullptr;
  if (least(dst_row_bytes, src_row_bytes) < lane_bytes) return nullptr;
  switch (run) {
    case 1:
      return widest_transpose<std::uint8_t>(dst_row_bytes);
    case 2:
      return widest_transpose<std::uint16_t>(dst_row_bytes);
    case 4:
      return widest_transpose<std::uint32_t>(dst_row_bytes);
    case 8:
      return widest_transpose<std::uint64_t>(dst_row_bytes);
    case lane_bytes:
      return widest_transpose<std::uint64_t, lane_bytes>(dst_row_bytes);
    default:
      return nullptr;
  }
}

// Removes and returns the axis on which one end has its smallest stride. It prefers later axes, and
// takes a stride of 0 for the largest.
Axis take_densest(Axis* axes, std::size_t& count, std::int64_t Axis::* end) {
  const auto density = [&](std::size_t i) {
    return static_cast<std::uint64_t>(magnitude(axes[i].*end) - 1);
  };
  std::size_t best = 0;
  for (std::size_t i = 1; i < count; ++i) best = density(i) <= density(best) ? i : best;
  const Axis taken = axes[best];
  for (--count; best < count; ++best) axes[best] = axes[best + 1];
  return taken;
}

// Copies a box of short runs and at least two axes. Two of them form a plane: the one that is
// densest in the destination, and of the rest the one that is densest in the source.
void copy_planes(const hr_box& box, Axis* axes, std::size_t count, bool bypass_cache) {
  auto* const dst = static_cast<std::byte*>(box.dst);
  const auto* const src = static_cast<const std::byte*>(box.src);
  const std::size_t run = box.run;
  const Axis along_dst = take_densest(axes, count, &Axis::dst);
  const Axis along_src = take_densest(axes, count, &Axis::src);
  if (const Transpose kernel = transpose_for(run, along_dst, along_src)) {
    return walk(axes, count, dst, src, [&](std::byte* to, const std::byte* from) {
      kernel({to, from, along_dst.extent, along_src.extent, along_src.dst, along_dst.src},
             bypass_cache);
    });
  }

  const bool swaps = along_dst.extent < shortest_inner_loop && along_dst.extent < along_src.extent;
  const Axis inner = swaps ? along_src : along_dst;
  const Axis outer = swaps ? along_dst : along_src;
  const bool crosses = along_src.src != 0 && magnitude(along_src.src) < magnitude(along_dst.src);
  std::int64_t length = inner.extent;
  if (swaps || crosses) length = outer.extent < shortest_inner_loop ? strip_length : square_side;
  const MoveLine move = mover_of_short(run);
  walk(axes, count, dst, src, [&](std::byte* to, const std::byte* from) {
    for_each_piece(outer.extent, 1, square_side, [&](std::int64_t top, std::int64_t rows) {
      for_each_piece(inner.extent, 1, length, [&](std::int64_t left, std::int64_t columns) {
        for (std::int64_t row = top; row < top + rows; ++row) {
          move(to + (row * outer.dst) + (left * inner.dst),
               from + (row * outer.src) + (left * inner.src), {columns, inner.dst, inner.src}, run);
        }
      });
    });
  });
}

void copy_box(const hr_box& box, bool bypass_cache) {
  auto* const dst = static_cast<std::byte*>(box.dst);
  const auto* const src = static_cast<const std::byte*>(box.src);
  const bool streams = bypass_cache && box.run >= shortest_streamed_run;
  const std::size_t rank = least(box.rank, HR_BOX_AXES);
  if (rank == 0) return (streams ? stream_runs : move_runs)(dst, src, {}, box.run);

  Axis axes[HR_BOX_AXES];  // NOLINT(modernize-avoid-c-arrays): see the top
  for (std::size_t i = 0; i < rank; ++i) {
    axes[i] = {static_cast<std::int64_t>(box.extent[i]), box.dst_stride[i], box.src_stride[i]};
  }
  if (rank > 1 && box.run < line_bytes) return copy_planes(box, axes, rank, bypass_cache);
  const MoveLine move = streams ? stream_runs : mover_of_short(box.run);
  walk(axes, rank - 1, dst, src,
       [&](std::byte* to, const std::byte* from) { move(to, from, axes[rank - 1], box.run); });
}

}  // namespace

void HEADRACE_ISA_COPY(const hr_box* boxes, std::size_t count, bool bypass_cache) {
  for (std::size_t i = 0; i < count; ++i) copy_box(boxes[i], bypass_cache);
  if (bypass_cache) publish_stores();
}

}  // namespace headrace::simd
