#include "headrace/tensor.h"

#include <algorithm>
#include <utility>

#include "base/errors.h"

namespace headrace {

Tensor Tensor::over(void* data, DType dtype, Dims shape, Device device,
                    std::shared_ptr<const void> owner) {
  Dims strides = row_major_strides(shape, dtype);
  return {data, dtype, std::move(shape), std::move(strides), device, std::move(owner)};
}

Tensor Tensor::slice(std::size_t axis, std::int64_t begin, std::int64_t end) const {
  if (axis >= shape.size() || begin < 0 || begin > end || end > shape[axis]) {
    fail(Kind::invalid, "the slice [", begin, ", ", end, ") on axis ", axis, " is not within ",
         describe(dtype, shape));
  }
  Tensor part = *this;
  part.shape[axis] = end - begin;
  if (data != nullptr) part.data = static_cast<std::byte*>(data) + (begin * strides[axis]);
  return part;
}

void Tensor::validate() const {
  auto size = static_cast<std::int64_t>(size_of(dtype));
  bool is_valid = strides.size() == shape.size();
  for (const std::int64_t extent : shape) {
    // Even an empty tensor must have row-major strides that fit.
    is_valid = is_valid && extent >= 0 &&
               !__builtin_mul_overflow(size, std::max<std::int64_t>(extent, 1), &size);
  }
  if (!is_valid || (data == nullptr && bytes() > 0)) {
    fail(Kind::invalid, "a tensor of ", describe(dtype, shape),
         is_valid ? " has no memory" : " has an impossible shape, or strides of another rank");
  }
}

std::size_t Tensor::bytes() const noexcept {
  std::size_t total = size_of(dtype);
  for (const std::int64_t extent : shape) total *= static_cast<std::size_t>(extent);
  return total;
}

bool Tensor::is_row_major() const noexcept {
  auto expected = static_cast<std::int64_t>(size_of(dtype));
  for (std::size_t axis = shape.size(); axis-- > 0; expected *= shape[axis]) {
    if (shape[axis] != 1 && strides[axis] != expected) return bytes() == 0;
  }
  return true;
}

Range Tensor::range() const noexcept {
  const auto origin = reinterpret_cast<std::uintptr_t>(data);
  Range range{origin, origin + size_of(dtype)};
  for (std::size_t axis = 0; axis < shape.size(); ++axis) {
    if (shape[axis] == 0) return {};
    const std::int64_t reach = (shape[axis] - 1) * strides[axis];
    (reach < 0 ? range.begin : range.end) += static_cast<std::uintptr_t>(reach);
  }
  return range;
}

Dims row_major_strides(const Dims& shape, DType dtype) {
  Dims strides(shape.size());
  auto stride = static_cast<std::int64_t>(size_of(dtype));
  for (std::size_t axis = shape.size(); axis-- > 0;) {
    strides[axis] = stride;
    if (shape[axis] < 0 ||
        __builtin_mul_overflow(stride, std::max<std::int64_t>(shape[axis], 1), &stride)) {
      fail(Kind::invalid, describe(dtype, shape),
           " is not a possible shape: an extent is negative, or the size overflows");
    }
  }
  return strides;
}

std::vector<Range> ranges_of(std::span<const Tensor> tensors) {
  std::vector<Range> ranges(tensors.size());
  std::ranges::transform(tensors, ranges.begin(), &Tensor::range);
  return ranges;
}

std::string describe(DType dtype, const Dims& shape) {
  std::string result = std::string(name_of(dtype)) + "[";
  for (std::size_t axis = 0; axis < shape.size(); ++axis) {
    result += (axis == 0 ? "" : ", ") + std::to_string(shape[axis]);
  }
  return result + "]";
}

}  // namespace headrace
