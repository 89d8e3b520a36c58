// Strided views of host or device memory.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "headrace/device.h"
#include "headrace/dtype.h"
#include "headrace/op.h"

namespace headrace {

using Dims = std::vector<std::int64_t>;

// A tensor is a view of memory. Copying the view copies no elements.
struct Tensor {
  void* data = nullptr;
  DType dtype = DType::u8;
  Dims shape{};
  Dims strides{};  // Strides are in bytes.
  Device device{};
  // Every task that uses this view keeps the owner alive. If it is null, the caller must keep the
  // memory alive.
  std::shared_ptr<const void> owner{};

  // Returns a row-major view of `data`.
  static Tensor over(void* data, DType dtype, Dims shape, Device device = {},
                     std::shared_ptr<const void> owner = {});

  // Returns a view of the elements [begin, end) along one axis.
  [[nodiscard]] Tensor slice(std::size_t axis, std::int64_t begin, std::int64_t end) const;

  // Throws unless there is a stride for each axis, no extent is negative, and the size fits.
  void validate() const;

  [[nodiscard]] std::size_t bytes() const noexcept;
  [[nodiscard]] bool is_row_major() const noexcept;
  // Returns the addresses from the lowest byte of any element to just past the highest.
  [[nodiscard]] Range range() const noexcept;
};

std::vector<Range> ranges_of(std::span<const Tensor> tensors);

// Returns the byte strides of a row-major tensor.
Dims row_major_strides(const Dims& shape, DType dtype);

// Returns a description for messages, such as "F32[2, 3]".
std::string describe(DType dtype, const Dims& shape);

}  // namespace headrace
