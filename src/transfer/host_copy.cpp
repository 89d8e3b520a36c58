#include "transfer/host_copy.h"

#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <utility>
#include <vector>

#include "base/parallel.h"
#include "base/process.h"
#include "simd/kernels.h"

namespace headrace {
namespace {

using BoxSpan = std::span<const hr_box>;

// This many threads fill the memory bus of one socket.
constexpr unsigned most_copy_threads = 8;
// A thread should have at least this much to do, and takes at most this much at a time.
constexpr std::uint64_t least_share_bytes = 128 << 10;
constexpr std::uint64_t most_share_bytes = 2 << 20;
// Passing a box to another core costs about as much as copying this many bytes.
constexpr std::uint64_t box_handover_bytes = 1 << 10;
// Boxes that interleave are copied in bands of rows of this size, which stay in the first cache.
constexpr std::uint64_t band_bytes = 16 << 10;
constexpr std::uint64_t buffer_bytes = 4 * band_bytes;
constexpr std::uint64_t fewest_band_rows = 16;
// Cuts are made at multiples of this, so that they split no cache line and no tile of a transpose.
constexpr std::uint64_t cut_unit = 64;

std::uint64_t bytes_of(const hr_box& box) {
  std::uint64_t bytes = box.run;
  for (const std::uint64_t extent : std::span(box.extent, box.rank)) bytes *= extent;
  return bytes;
}

// If two boxes are columns of one matrix at either end, returns that matrix's pitch, and else 0.
std::uint64_t shared_pitch(const hr_box& a, const hr_box& b) {
  if (a.rank == 0 || b.rank == 0 || a.extent[0] != b.extent[0]) return 0;
  const auto pitch = [](const void* x, std::int64_t x_stride, const void* y,
                        std::int64_t y_stride) -> std::uint64_t {
    const auto distance = reinterpret_cast<std::intptr_t>(y) - reinterpret_cast<std::intptr_t>(x);
    const bool is_shared = x_stride == y_stride && std::abs(distance) < std::abs(x_stride);
    return is_shared ? static_cast<std::uint64_t>(std::abs(x_stride)) : 0;
  };
  return std::max(pitch(a.dst, a.dst_stride[0], b.dst, b.dst_stride[0]),
                  pitch(a.src, a.src_stride[0], b.src, b.src_stride[0]));
}

// Starts to load the rows of the source that follow those of a box with one axis, if they are
// dense.
void prefetch_next(const hr_box& box) {
  if (std::cmp_not_equal(box.src_stride[0], box.run)) return;
  const std::uint64_t bytes = box.run * box.extent[0];
  for (std::uint64_t at = bytes; at < 2 * bytes; at += cut_unit) {
    __builtin_prefetch(static_cast<const std::byte*>(box.src) + at, 0, 2);
  }
}

// Describes what one thread does at a time. That is all of `boxes` if `band` is 0. Otherwise it is
// their indices [begin, end) on `axis`, in steps of `band`. Axis `rank` is the run.
struct Share {
  BoxSpan boxes;
  std::uint64_t band = 0;
  std::uint64_t axis = 0;
  std::uint64_t begin = 0;
  std::uint64_t end = 0;

  void copy(bool bypass_cache) const {
    const auto copy_boxes = simd::kernels().copy_boxes;
    if (band == 0) return copy_boxes(boxes.data(), boxes.size(), bypass_cache);
    if (bypass_cache && fills_short_rows()) return copy_through_buffer();
    // The kernel ends with a fence, so each call should get many boxes.
    std::array<hr_box, 32> parts;  // NOLINT(*-member-init): only the filled ones are read.
    std::size_t count = 0;
    for (std::uint64_t first = begin; first < end; first += band) {
      for (const hr_box& box : boxes) {
        parts[count++] = part_of(box, first, std::min(band, end - first));
        if (count == parts.size()) copy_boxes(parts.data(), std::exchange(count, 0), bypass_cache);
      }
    }
    copy_boxes(parts.data(), count, bypass_cache);
  }

  // Returns true if the boxes are all the columns of one contiguous destination, whose bands fit
  // the buffer.
  [[nodiscard]] bool fills_short_rows() const {
    const std::int64_t pitch = boxes.front().dst_stride[0];
    std::int64_t filled = 0;
    for (const hr_box& box : boxes) {
      const bool continues = box.dst == static_cast<std::byte*>(boxes.front().dst) + filled;
      if (box.rank != 1 || box.dst_stride[0] != pitch || !continues) return false;
      filled += static_cast<std::int64_t>(box.run);
    }
    return axis == 0 && filled == pitch && band * static_cast<std::uint64_t>(pitch) <= buffer_bytes;
  }

  // Assembles each band in the cache, and then writes it past the cache, so that the destination
  // is never read.
  void copy_through_buffer() const {
    const auto copy_boxes = simd::kernels().copy_boxes;
    const auto pitch = static_cast<std::uint64_t>(boxes.front().dst_stride[0]);
    alignas(cut_unit) std::array<std::byte, buffer_bytes> buffer;  // NOLINT(*-member-init)
    for (std::uint64_t first = begin; first < end; first += band) {
      const std::uint64_t rows = std::min(band, end - first);
      std::byte* column = buffer.data();
      for (const hr_box& box : boxes) {
        hr_box part = part_of(box, first, rows);
        prefetch_next(part);
        part.dst = std::exchange(column, column + box.run);
        copy_boxes(&part, 1, false);
      }
      const hr_box out{
          part_of(boxes.front(), first, rows).dst, buffer.data(), rows * pitch, 0, {}, {}, {}};
      copy_boxes(&out, 1, true);
    }
  }

  [[nodiscard]] hr_box part_of(hr_box box, std::uint64_t first, std::uint64_t length) const {
    const bool is_run = axis == box.rank;
    const auto index = static_cast<std::int64_t>(first);
    box.dst = static_cast<std::byte*>(box.dst) + (index * (is_run ? 1 : box.dst_stride[axis]));
    box.src =
        static_cast<const std::byte*>(box.src) + (index * (is_run ? 1 : box.src_stride[axis]));
    (is_run ? box.run : box.extent[axis]) = length;
    return box;
  }
};

std::uint64_t extent_of(const hr_box& box, std::uint64_t axis) {
  return axis == box.rank ? box.run : box.extent[axis];
}

// Returns the outermost axis that is long enough to be cut into `parts`, or else the longest.
std::uint64_t axis_to_cut(const hr_box& box, std::uint64_t parts) {
  std::uint64_t longest = 0;
  for (std::uint64_t axis = 0; axis <= box.rank; ++axis) {
    if (extent_of(box, axis) >= parts) return axis;
    if (extent_of(box, axis) > extent_of(box, longest)) longest = axis;
  }
  return longest;
}

// Returns true if cache lines of the source span several indices of this axis.
bool is_dense_in_source(const hr_box& box, std::uint64_t axis) {
  return axis == box.rank || std::cmp_less(std::abs(box.src_stride[axis]), cut_unit);
}

// Cuts one box, or several that share `pitch`, into about `parts` shares.
void add_cut_shares(BoxSpan boxes, std::uint64_t pitch, std::uint64_t parts,
                    std::vector<Share>& shares) {
  const hr_box& first = boxes.front();
  const std::uint64_t axis = pitch > 0 ? 0 : axis_to_cut(first, parts);
  const std::uint64_t extent = extent_of(first, axis);
  const auto is_dense = [&](const hr_box& box) { return is_dense_in_source(box, axis); };
  const std::uint64_t unit = std::ranges::any_of(boxes, is_dense) ? cut_unit : 1;
  const auto round_up = [&](std::uint64_t count) { return (count + unit - 1) / unit * unit; };
  const std::uint64_t step = round_up((extent + parts - 1) / parts);
  const std::uint64_t band =
      pitch > 0 ? round_up(std::max(band_bytes / pitch, fewest_band_rows)) : step;
  for (std::uint64_t begin = 0; begin < extent; begin += step) {
    shares.push_back({boxes, band, axis, begin, std::min(begin + step, extent)});
  }
}

std::vector<Share> shares_of(BoxSpan boxes, std::uint64_t share_bytes) {
  std::vector<Share> shares;
  std::size_t whole = 0;  // The boxes from this one to `begin` are in no share yet.
  std::uint64_t whole_bytes = 0;
  const auto add_whole = [&](std::size_t end) {
    if (whole < end) shares.push_back({boxes.subspan(whole, end - whole)});
    whole = end;
    whole_bytes = 0;
  };
  for (std::size_t begin = 0, end = 1; begin < boxes.size(); begin = end++) {
    std::uint64_t bytes = bytes_of(boxes[begin]);
    std::uint64_t pitch = 0;
    for (; end < boxes.size(); bytes += bytes_of(boxes[end++])) {
      const std::uint64_t next = shared_pitch(boxes[end - 1], boxes[end]);
      if (next == 0) break;
      pitch = next;
    }
    if (bytes > (pitch > 0 ? band_bytes : share_bytes)) {
      add_whole(begin);
      whole = end;
      const std::uint64_t parts = (bytes + share_bytes - 1) / share_bytes;
      add_cut_shares(boxes.subspan(begin, end - begin), pitch, parts, shares);
    } else {
      whole_bytes += bytes;
      if (whole_bytes >= share_bytes) add_whole(end);
    }
  }
  add_whole(boxes.size());
  return shares;
}

// Returns the size from which a copy should bypass the cache. One that fits in the last cache is
// faster through it, but a server's cache is shared by many more cores than a copy uses.
std::uint64_t bytes_beyond_cache() {
  static const std::uint64_t bytes = std::clamp<std::uint64_t>(
      static_cast<std::uint64_t>(std::max(sysconf(_SC_LEVEL3_CACHE_SIZE), 0L)) / 4 * 3,
      simd::bypass_cache_bytes, 3 * simd::bypass_cache_bytes);
  return bytes;
}

unsigned threads_for(std::uint64_t bytes) {
  const auto wanted = std::min<std::uint64_t>(bytes / least_share_bytes, most_copy_threads);
  // A stream of low priority runs under SCHED_BATCH, and leaves the other cores to the computation.
  if (wanted < 2 || sched_getscheduler(0) == SCHED_BATCH) return 1;
  return std::min(static_cast<unsigned>(wanted), usable_cores());
}

}  // namespace

void copy_on_host(BoxSpan boxes) {
  std::uint64_t total = 0;
  for (const hr_box& box : boxes) total += bytes_of(box);
  if (total <= band_bytes) return Share{boxes}.copy(false);

  const unsigned threads = threads_for(total - std::min(total, boxes.size() * box_handover_bytes));
  const std::uint64_t even_share = (total + threads - 1) / threads;
  const std::vector<Share> shares = shares_of(boxes, std::min(even_share, most_share_bytes));
  const bool bypass_cache = total >= bytes_beyond_cache();
  run_in_parallel(shares.size(), threads, [&](std::size_t i) { shares[i].copy(bypass_cache); });
}

}  // namespace headrace
