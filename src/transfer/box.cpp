#include "transfer/box.h"

#include <algorithm>
#include <cstdlib>
#include <span>
#include <utility>

namespace headrace {
namespace {

using Axis = Box::Axis;

std::uintptr_t address(const void* data, std::int64_t offset = 0) {
  return reinterpret_cast<std::uintptr_t>(data) + static_cast<std::uintptr_t>(offset);
}

// Describes the part of a box that remains when the indices of some outer axes are fixed.
struct Part {
  std::uintptr_t dst;
  std::uintptr_t src;
  std::size_t bytes;
  std::span<const Axis> axes;

  [[nodiscard]] Part row(std::size_t index) const {
    const Axis& outer = axes.front();
    return {dst + (index * static_cast<std::uintptr_t>(outer.dst)),
            src + (index * static_cast<std::uintptr_t>(outer.src)), bytes / outer.extent,
            axes.subspan(1)};
  }
};

hr_box& add(std::vector<hr_box>& out, std::uintptr_t dst, std::uintptr_t src, std::size_t run) {
  // GCC would zero a new box with `rep stos`, which takes half as long as copying 1 KiB does.
  static constexpr hr_box blank{};
  hr_box& box = out.emplace_back(blank);
  box.dst = reinterpret_cast<void*>(dst);
  box.src = reinterpret_cast<const void*>(src);
  box.run = run;
  return box;
}

// Appends the copies for bytes [begin, end), which consist of the end of one row, some whole rows,
// and the start of another row.
void lower_part(const Part& part, std::size_t run, std::size_t begin, std::size_t end,
                std::vector<hr_box>& out) {
  if (part.axes.empty()) {
    add(out, part.dst + begin, part.src + begin, end - begin);
    return;
  }
  const std::size_t row_bytes = part.bytes / part.axes.front().extent;
  while (begin < end) {
    const std::size_t index = begin / row_bytes;
    const std::size_t within = begin % row_bytes;
    const std::size_t whole_rows = within == 0 ? (end - begin) / row_bytes : 0;
    const Part row = part.row(index);
    if (whole_rows > 1 && part.axes.size() <= HR_BOX_AXES) {
      hr_box& box = add(out, row.dst, row.src, run);
      for (const Axis& axis : part.axes) {
        box.extent[box.rank] = box.rank == 0 ? whole_rows : axis.extent;
        box.dst_stride[box.rank] = axis.dst;
        box.src_stride[box.rank++] = axis.src;
      }
      begin += whole_rows * row_bytes;
    } else {
      const std::size_t taken = std::min(row_bytes - within, end - begin);
      lower_part(row, run, within, within + taken, out);
      begin += taken;
    }
  }
}

Range range_of(const hr_box& box, const void* origin, const std::int64_t* strides) {
  Range range{address(origin), address(origin) + box.run};
  for (std::uint64_t axis = 0; axis < box.rank; ++axis) {
    const auto reach = (box.extent[axis] - 1) * static_cast<std::uintptr_t>(strides[axis]);
    (strides[axis] < 0 ? range.begin : range.end) += reach;
  }
  return range;
}

}  // namespace

Box::Box(std::uintptr_t dst, const Dims& dst_strides, std::uintptr_t src, const Dims& src_strides,
         const Tensor& like, bool follow_dst)
    : dst_(dst), src_(src), bytes_(like.bytes()), run_(size_of(like.dtype)) {
  if (bytes_ == 0) return;
  const auto lengthens_run = [this](const Axis& axis) {
    return axis.dst == axis.src && std::cmp_equal(axis.dst, run_);
  };
  // The axes are visited innermost first, so that a contiguous copy allocates nothing.
  for (std::size_t i = like.shape.size(); i-- > 0;) {
    const Axis axis{static_cast<std::uint64_t>(like.shape[i]), dst_strides[i], src_strides[i]};
    if (axes_.empty() && lengthens_run(axis)) {
      run_ *= axis.extent;
    } else if (axis.extent > 1) {
      if (axes_.empty()) axes_.reserve(i + 1);
      axes_.push_back(axis);
    }
  }
  if (follow_dst) {
    std::ranges::sort(axes_, {}, [](const Axis& axis) { return std::abs(axis.dst); });
  }
  std::size_t kept = 0;
  for (const Axis axis : axes_) {
    const auto continues = [&](const Axis& inner) {
      const auto extent = static_cast<std::int64_t>(inner.extent);
      return axis.dst == inner.dst * extent && axis.src == inner.src * extent;
    };
    if (kept == 0 && lengthens_run(axis)) {
      run_ *= axis.extent;
    } else if (kept > 0 && continues(axes_[kept - 1])) {
      axes_[kept - 1].extent *= axis.extent;
    } else {
      axes_[kept++] = axis;
    }
  }
  axes_.resize(kept);
  std::ranges::reverse(axes_);
}

Box Box::between(const Tensor& dst, const Tensor& src) { return into(dst, 0, src); }

Box Box::into(const Tensor& whole, std::int64_t offset, const Tensor& piece) {
  return {
      address(whole.data, offset), whole.strides, address(piece.data), piece.strides, piece, true};
}

Box Box::out_of(const Tensor& whole, std::int64_t offset, const Tensor& piece) {
  return {address(piece.data), piece.strides, address(whole.data, offset),
          whole.strides,       piece,         true};
}

Box Box::row_by_row(const Tensor& dst, const Tensor& src) {
  return {address(dst.data), dst.strides, address(src.data), src.strides, src, false};
}

void Box::lower(std::size_t begin, std::size_t end, std::vector<hr_box>& out) const {
  if (begin < end) lower_part({dst_, src_, bytes_, axes_}, run_, begin, end, out);
}

void Box::pack(std::size_t begin, std::size_t end, std::byte* to, std::vector<hr_box>& out) const {
  Box packing = with_dense(&Axis::dst);
  packing.dst_ = address(to) - begin;
  packing.lower(begin, end, out);
}

void Box::unpack(std::size_t begin, std::size_t end, const std::byte* from,
                 std::vector<hr_box>& out) const {
  Box unpacking = with_dense(&Axis::src);
  unpacking.src_ = address(from) - begin;
  unpacking.lower(begin, end, out);
}

Box Box::with_dense(std::int64_t Axis::* stride) const {
  Box result = *this;
  std::size_t row_bytes = bytes_;
  for (Axis& axis : result.axes_) {
    row_bytes /= axis.extent;
    axis.*stride = static_cast<std::int64_t>(row_bytes);
  }
  return result;
}

Range dst_range(const hr_box& box) noexcept { return range_of(box, box.dst, box.dst_stride); }

Range src_range(const hr_box& box) noexcept { return range_of(box, box.src, box.src_stride); }

}  // namespace headrace
