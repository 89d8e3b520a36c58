// Finds the tensors of a state that overlap, so that a save can store their memory once.
#include <algorithm>
#include <span>
#include <tuple>
#include <vector>

#include "nodes.h"

namespace headrace::python {
namespace {

struct ViewSpan {
  Range range;
  const Tensor* tensor;
};

// Returns true if the tensor can be given as an offset and strides in an array of its dtype. An
// expanded tensor is left out, since it comes back dense.
bool is_forward_view(const Tensor& tensor) {
  const auto width = static_cast<std::int64_t>(size_of(tensor.dtype));
  bool is_forward = tensor.bytes() > 0 && reinterpret_cast<std::intptr_t>(tensor.data) % width == 0;
  for (std::size_t axis = 0; is_forward && axis < tensor.shape.size(); ++axis) {
    const std::int64_t stride = tensor.strides[axis];
    is_forward = tensor.shape[axis] == 1 || (stride > 0 && stride % width == 0);
  }
  return is_forward;
}

// Counts the bytes that storing each view would take. Tied views are adjacent, and count once.
std::size_t bytes_apart(std::span<const ViewSpan> group) {
  std::size_t bytes = 0;
  const Tensor* last = nullptr;
  for (const auto& [range, tensor] : group) {
    const bool is_tied =
        last != nullptr && std::tie(last->data, last->shape, last->strides) ==
                               std::tie(tensor->data, tensor->shape, tensor->strides);
    if (!is_tied) bytes += tensor->bytes();
    last = tensor;
  }
  return bytes;
}

// Returns the offset, shape and strides of a view within `base`, in elements.
nb::tuple geometry_in(const Tensor& base, const Tensor& view) {
  const auto width = static_cast<std::int64_t>(size_of(view.dtype));
  nb::list shape;
  nb::list strides;
  for (std::size_t axis = 0; axis < view.shape.size(); ++axis) {
    shape.append(view.shape[axis]);
    strides.append(std::max<std::int64_t>(view.strides[axis] / width, 1));
  }
  const auto offset = static_cast<std::byte*>(view.data) - static_cast<std::byte*>(base.data);
  return nb::make_tuple(offset / width, shape, strides);
}

// Replaces each view that overlaps others with its base: the memory that they cover together. A
// group is left alone unless its views have more bytes than the base. `is_free(index)` says whether
// a view may be replaced. Returns the geometry of each replaced view by its index.
nb::dict merge_overlapping(Views& views, const nb::callable& is_free) {
  std::vector<ViewSpan> spans;
  spans.reserve(views.tensors.size());
  for (const Tensor& tensor : views.tensors) {
    if (is_forward_view(tensor)) spans.push_back({tensor.range(), &tensor});
  }
  const auto space_of = [](const ViewSpan& each) {
    const Device& device = each.tensor->device;
    return std::tuple(&device.backend(), device.index(), each.tensor->dtype);
  };
  std::ranges::sort(spans, [&](const ViewSpan& a, const ViewSpan& b) {
    if (a.range.begin != b.range.begin) return a.range.begin < b.range.begin;
    return std::tie(a.tensor->shape, a.tensor->strides, a.tensor) <
           std::tie(b.tensor->shape, b.tensor->strides, b.tensor);
  });
  std::ranges::stable_sort(spans, {}, space_of);

  nb::dict replaced;
  for (auto first = spans.begin(), last = first; first != spans.end(); first = last) {
    Range whole = first->range;
    for (++last; last != spans.end() && last->range.begin < whole.end &&
                 space_of(*last) == space_of(*first);
         ++last) {
      whole.end = std::max(whole.end, last->range.end);
    }
    const std::span group(first, last);
    const std::size_t bytes = whole.end - whole.begin;
    if (bytes_apart(group) <= bytes) continue;

    // If one tensor is the whole base, the others are stored as tied to it.
    const auto cover = std::ranges::find_if(group, [&](const ViewSpan& each) {
      return each.tensor->is_row_major() && each.tensor->bytes() == bytes;
    });
    const Tensor& lowest = *first->tensor;
    const auto count = static_cast<std::int64_t>(bytes / size_of(lowest.dtype));
    const Tensor base = cover != group.end()
                            ? *cover->tensor
                            : Tensor::over(lowest.data, lowest.dtype, {count}, lowest.device);
    for (const auto& [range, tensor] : group) {
      const auto index = static_cast<std::size_t>(tensor - views.tensors.data());
      const bool is_base = tensor->shape == base.shape && tensor->strides == base.strides;
      if (is_base || !nb::cast<bool>(is_free(index))) continue;
      replaced[nb::int_(index)] = geometry_in(base, *tensor);
      views.tensors[index] = base;
    }
  }
  return replaced;
}

}  // namespace

void bind_overlapping_views(nb::module_& module) {
  module.def("merge_overlapping", &merge_overlapping);
}

}  // namespace headrace::python
