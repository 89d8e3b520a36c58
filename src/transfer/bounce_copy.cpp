#include "transfer/bounce_copy.h"

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstdlib>
#include <memory>
#include <numeric>
#include <utility>
#include <vector>

#include "base/errors.h"
#include "base/process.h"
#include "memory/pool.h"
#include "simd/kernels.h"
#include "transfer/box.h"
#include "transfer/runs.h"

namespace headrace {
namespace {

using Boxes = std::vector<hr_box>;

// A run of up to this size takes far less time to move than the call that moves it.
constexpr std::uint64_t short_run_bytes = 4096;
// A batch with more short runs than this is bounced. The first limit is about 20 ms of calls. The
// second applies where copies block anyway, since bouncing then costs only a few calls.
constexpr std::uint64_t max_queued_runs = 4096;
constexpr std::uint64_t max_blocking_runs = 16;
constexpr std::uint64_t min_call_reduction = 4;
constexpr std::uint64_t bounce_buffer_bytes = 8 << 20;

struct BounceBuffers {
  std::shared_ptr<Pool> pool = std::make_shared<Pool>(16 * bounce_buffer_bytes);
};

bool has_short_runs(const hr_box& box) { return box.rank > 0 && box.run <= short_run_bytes; }

hr_box reversed(hr_box box) {
  box.dst = const_cast<void*>(std::exchange(box.src, box.dst));
  std::swap(box.dst_stride, box.src_stride);
  return box;
}

// Describes a box's source as a few long ranges that are packed end to end on the host.
struct PackedSource {
  // A range may include gaps of up to `widest_gap` bytes.
  PackedSource(const hr_box& box, std::uint64_t widest_gap) {
    std::array<std::size_t, HR_BOX_AXES> all{};
    std::iota(all.begin(), all.end(), 0);
    const auto step = [&](std::size_t axis) {
      return axis < box.rank ? static_cast<std::uint64_t>(std::abs(box.src_stride[axis]))
                             : UINT64_MAX;
    };
    std::ranges::stable_sort(all, {}, step);

    bytes = fetch.run = box.run;
    for (const std::size_t axis : std::span(all).first(box.rank)) {
      if (fetch.rank == 0 && step(axis) <= bytes + widest_gap) {
        const std::uint64_t reach = (box.extent[axis] - 1) * step(axis);
        strides[axis] = box.src_stride[axis];
        if (strides[axis] < 0) origin += reach;
        fetch.run = bytes += reach;
      } else {
        fetch.extent[fetch.rank] = box.extent[axis];
        fetch.src_stride[fetch.rank] = box.src_stride[axis];
        fetch.dst_stride[fetch.rank++] = strides[axis] = static_cast<std::int64_t>(bytes);
        bytes *= box.extent[axis];
      }
    }
    fetch.src = static_cast<const std::byte*>(box.src) - origin;
  }

  // Makes `box` read the packed bytes at `place`, and returns the copy that puts them there.
  hr_box redirect(hr_box& box, std::byte* place) const {
    box.src = place + origin;
    std::ranges::copy(strides, box.src_stride);
    hr_box filling = fetch;
    filling.dst = place;
    return filling;
  }

  hr_box fetch{};
  std::array<std::int64_t, HR_BOX_AXES> strides{};
  std::uint64_t origin = 0;  // This is the offset of the box's first run.
  std::uint64_t bytes = 0;
};

// Groups boxes whose destinations are interleaved, as the pieces of a concat are.
struct InterleavedBoxes {
  Boxes boxes;
  Range written;
  std::uint64_t bytes = 0;

  [[nodiscard]] bool has_no_gaps() const { return bytes == written.end - written.begin; }
};

std::vector<InterleavedBoxes> group_interleaved(Boxes boxes) {
  std::ranges::sort(boxes, {}, [](const hr_box& box) { return dst_range(box).begin; });
  std::vector<InterleavedBoxes> groups;
  for (const hr_box& box : boxes) {
    const Range range = dst_range(box);
    if (groups.empty() || !groups.back().written.intersects(range)) groups.push_back({{}, range});
    InterleavedBoxes& group = groups.back();
    group.boxes.push_back(box);
    group.written.end = std::max(group.written.end, range.end);
    group.bytes += box.run * count_runs({&box, 1});
  }
  return groups;
}

// Splits each box in half along its outermost axis that has an extent above 1.
std::array<Boxes, 2> halves_of(const Boxes& boxes) {
  std::array<Boxes, 2> halves;
  for (hr_box box : boxes) {
    const std::span extents(box.extent, box.rank);
    const auto cut = std::ranges::find_if(extents, [](std::uint64_t each) { return each > 1; });
    if (cut != extents.end()) {
      const auto axis = cut - extents.begin();
      const std::uint64_t whole = std::exchange(*cut, *cut / 2);
      halves[0].push_back(box);
      const auto skipped = static_cast<std::int64_t>(std::exchange(*cut, whole - *cut));
      box.dst = static_cast<std::byte*>(box.dst) + (skipped * box.dst_stride[axis]);
      box.src = static_cast<const std::byte*>(box.src) + (skipped * box.src_stride[axis]);
    }
    halves[1].push_back(box);
  }
  return halves;
}

class BounceCopy {
 public:
  BounceCopy(Device device, hr_stream stream, hr_direction direction)
      : device_(device), stream_(stream), direction_(direction) {}

  void copy(Boxes boxes) {
    for (const InterleavedBoxes& group : group_interleaved(std::move(boxes))) copy(group);
  }

  // Waits until the device has finished with the bounce buffer.
  void finish() const {
    if (block_) synchronize();
  }

 private:
  void copy(const InterleavedBoxes& group) {
    const bool is_whole = direction_ != HR_TO_HOST && group.has_no_gaps();
    if (group.boxes.size() > 1 && !is_whole) {
      for (const hr_box& box : group.boxes) copy(Boxes{box});
      return;
    }
    std::uint64_t bytes = is_whole ? group.bytes : 0;
    std::uint64_t calls = is_whole ? 1 : 0;
    const auto count = [&](const PackedSource& packed) {
      bytes += packed.bytes;
      calls += count_runs({&packed.fetch, 1});
    };
    for (const hr_box& box : group.boxes) {
      if (direction_ != HR_FROM_HOST) count({box, short_run_bytes});
      if (direction_ != HR_TO_HOST && !is_whole) count({reversed(box), 0});
    }
    if (calls * min_call_reduction > count_runs(group.boxes)) {
      copy_each_run(device_, stream_, direction_, group.boxes);
    } else if (bytes > bounce_buffer_bytes) {
      for (Boxes& half : halves_of(group.boxes)) copy(std::move(half));
    } else {
      rearrange(group, is_whole);
    }
  }

  void rearrange(const InterleavedBoxes& group, bool is_whole) {
    std::byte* next = block();
    Boxes on_host = group.boxes;
    Boxes downloads;
    Boxes uploads;
    if (is_whole) {
      uploads.push_back(
          {reinterpret_cast<void*>(group.written.begin), next, group.bytes, 0, {}, {}, {}});
      for (hr_box& box : on_host) {
        box.dst = next + (reinterpret_cast<std::uintptr_t>(box.dst) - group.written.begin);
      }
      next += group.bytes;
    }
    const auto stage = [&](hr_box& box, std::uint64_t widest_gap) {
      const PackedSource packed(box, widest_gap);
      return packed.redirect(box, std::exchange(next, next + packed.bytes));
    };
    for (hr_box& box : on_host) {
      if (direction_ != HR_FROM_HOST) downloads.push_back(stage(box, short_run_bytes));
      if (direction_ == HR_TO_HOST || is_whole) continue;
      hr_box backward = reversed(box);
      uploads.push_back(reversed(stage(backward, 0)));
      box = reversed(backward);
    }
    copy_each_run(device_, stream_, HR_TO_HOST, downloads);
    synchronize();
    simd::kernels().copy_boxes(on_host.data(), on_host.size(), false);
    copy_each_run(device_, stream_, HR_FROM_HOST, uploads);
  }

  std::byte* block() {
    if (!block_) {
      // Wait first, so that a stream that is waiting for other ranks holds no block.
      synchronize();
      block_ = per_process<BounceBuffers>().pool->acquire(bounce_buffer_bytes);
      block_->pin(device_);
    }
    return block_->data();
  }

  void synchronize() const {
    device_.check(device_.backend().stream_synchronize(device_.index(), stream_));
  }

  Device device_;
  hr_stream stream_;
  hr_direction direction_;
  Block block_;
};

}  // namespace

bool has_many_short_runs(Device device, std::span<const hr_box> boxes) {
  const hr_backend& table = device.backend();
  // Graph capture could not record the host's part of a bounce copy.
  if (table.copy_boxes != nullptr || table.is_capturing != nullptr) return false;
  std::uint64_t runs = 0;
  for (const hr_box& box : boxes) runs += has_short_runs(box) ? count_runs({&box, 1}) : 0;
  return runs > (device.copy_blocks() ? max_blocking_runs : max_queued_runs);
}

void bounce_copy(Device device, hr_stream stream, hr_direction direction,
                 std::span<const hr_box> boxes) {
  Boxes with_short_runs;
  Boxes with_long_runs;
  for (const hr_box& box : boxes)
    (has_short_runs(box) ? with_short_runs : with_long_runs).push_back(box);
  BounceCopy bounce(device, stream, direction);
  const auto failure = attempt([&] { bounce.copy(std::move(with_short_runs)); });
  // After a failed wait the stream may still be using the buffer, so the wait is tried again.
  const auto unfinished = attempt([&] { bounce.finish(); });
  if (unfinished) attempt([&] { bounce.finish(); });
  if (failure || unfinished) std::rethrow_exception(failure ? failure : unfinished);
  copy_each_run(device, stream, direction, with_long_runs);
}

}  // namespace headrace
