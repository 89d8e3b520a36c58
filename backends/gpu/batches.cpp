#include "gpu/batches.h"

#include <algorithm>
#include <cstddef>
#include <limits>
#include <utility>
#include <vector>

#include "gpu/launch_config.h"

namespace headrace::gpu {
namespace {

// Between host and device, a copy engine is faster than a kernel and takes no multiprocessor from
// the job, but each copy costs a few microseconds. So the engine gets large boxes, and batches of
// only a few.
constexpr std::uint64_t engine_bytes = 256 << 10;
constexpr std::size_t few_boxes = 4;

// Makes one 2-D copy of the rows along `axis`. It returns false if the vendor does not accept their
// pitches.
bool copy_rows(Context& context, Handle stream, const hr_box& box, std::uint64_t axis, Address dst,
               Address src) {
  return context.copy_rows(
      stream, {dst, static_cast<std::size_t>(box.dst_stride[axis]), src,
               static_cast<std::size_t>(box.src_stride[axis]), box.run, box.extent[axis]});
}

// Copies a box by looping over its axes from `axis` inwards. Where it can, it makes the innermost
// axis one 2-D copy.
void copy_axes(Context& context, Handle stream, const hr_box& box, std::uint64_t axis, Address dst,
               Address src, bool pitched) {
  if (axis == box.rank || axis == HR_BOX_AXES) {
    return context.copy(stream, dst, src, box.run);
  }
  if (pitched && axis + 1 == box.rank && copy_rows(context, stream, box, axis, dst, src)) return;
  for (std::uint64_t i = 0; i < box.extent[axis]; ++i) {
    copy_axes(context, stream, box, axis + 1,
              dst + (i * static_cast<Address>(box.dst_stride[axis])),
              src + (i * static_cast<Address>(box.src_stride[axis])), pitched);
  }
}

// Copies any box with the copy engine. When the kernels are loaded, only contiguous boxes come
// here.
void copy_by_engine(Context& context, Handle stream, hr_box box) {
  const auto is_pitch = [&](std::int64_t stride) {
    return std::cmp_greater_equal(stride, box.run) &&
           stride <= std::numeric_limits<std::int32_t>::max();
  };
  // The longest axis that a 2-D copy can take goes innermost.
  bool pitched = false;
  for (std::uint64_t axis = box.rank; axis-- > 0;) {
    const std::uint64_t last = box.rank - 1;
    if (!is_pitch(box.dst_stride[axis]) || !is_pitch(box.src_stride[axis])) continue;
    if (pitched && box.extent[axis] <= box.extent[last]) continue;
    std::swap(box.extent[axis], box.extent[last]);
    std::swap(box.dst_stride[axis], box.dst_stride[last]);
    std::swap(box.src_stride[axis], box.src_stride[last]);
    pitched = true;
  }
  copy_axes(context, stream, box, 0, address_of(box.dst), address_of(box.src), pitched);
}

hr_box as_kernels_see(Context& context, hr_box box, hr_direction direction) {
  if (direction == HR_TO_HOST) box.dst = pointer_to(context.mapped(address_of(box.dst)));
  if (direction == HR_FROM_HOST) box.src = pointer_to(context.mapped(address_of(box.src)));
  return box;
}

template <typename Sum>
void sum_in_batches(Context& context, Handle stream, std::span<const hr_span> spans, Sum* sums,
                    decltype(&Launcher::hash) launch) {
  Launcher& launcher = context.require_launcher();
  while (!spans.empty()) {
    const auto batch = spans.first(std::min(spans.size(), Scratch::arena_bytes / sizeof *sums));
    // Atomics do not work on host memory, so the sums are computed on the device and then copied. A
    // kernel copies them if it can, since the copy engine may be busy with the very tensors that
    // they describe.
    const std::size_t bytes = batch.size() * sizeof *sums;
    Scratch::Lease lease = launcher.scratch().take(bytes, stream);
    (launcher.*launch)(stream, batch, lease);
    if (context.maps_host()) {
      ContiguousCopy send{0, context.mapped(address_of(sums)), lease.device(), bytes};
      launcher.copy(stream, {&send, 1}, HR_TO_HOST);
    } else {
      context.copy(stream, address_of(sums), lease.device(), bytes);
    }
    lease.finish();
    spans = spans.subspan(batch.size());
    sums += batch.size();
  }
}

}  // namespace

void copy_boxes(Context& context, Handle stream, hr_direction direction,
                std::span<const hr_box> boxes) {
  const bool crosses = direction != HR_WITHIN_DEVICE;
  Launcher* launcher = crosses && !context.maps_host() ? nullptr : context.launcher();
  const auto is_large = [&](const hr_box& box) {
    return crosses && box.rank == 0 && box.run >= engine_bytes;
  };
  const bool contiguous =
      std::ranges::all_of(boxes, [](const hr_box& box) { return box.rank == 0; });
  const std::size_t small =
      boxes.size() - static_cast<std::size_t>(std::ranges::count_if(boxes, is_large));
  if (launcher == nullptr || (contiguous && small <= (crosses ? few_boxes : 1))) {
    for (const hr_box& box : boxes) copy_by_engine(context, stream, box);
    return;
  }

  std::vector<ContiguousCopy> contiguous_copies;
  std::vector<StridedCopy> strided_copies;
  contiguous ? contiguous_copies.reserve(small) : strided_copies.reserve(small);
  const auto add = [&](const hr_box& box) {
    contiguous ? contiguous_copies.push_back(contiguous_copy_of(box))
               : add_strided_copies(box, strided_copies);
  };
  for (const hr_box& box : boxes) {
    if (is_large(box)) {
      copy_by_engine(context, stream, box);
    } else if (crosses) {
      add(as_kernels_see(context, box, direction));
    } else {
      add(box);
    }
  }
  launcher->copy(stream, contiguous_copies, direction);
  launcher->copy(stream, strided_copies, direction);
}

void fingerprint(Context& context, Handle stream, std::span<const hr_span> spans,
                 std::uint64_t* sums) {
  sum_in_batches(context, stream, spans, sums, &Launcher::fingerprint);
}

void hash(Context& context, Handle stream, std::span<const hr_span> spans, hr_hash* hashes) {
  sum_in_batches(context, stream, spans, hashes, &Launcher::hash);
}

}  // namespace headrace::gpu
