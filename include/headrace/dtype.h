// The element types of tensors.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string_view>

namespace headrace {

// clang-format off
enum class DType : std::uint8_t {
  boolean, u8, i8, u16, i16, u32, i32, u64, i64,
  f16, bf16, f32, f64, c32, c64, c128,
  f8_e4m3, f8_e5m2, f8_e8m0, f8_e4m3fnuz, f8_e5m2fnuz,
  f4x2,  // One byte holds two 4-bit floats.
};
// clang-format on

// Returns the size of one element in bytes.
std::size_t size_of(DType dtype) noexcept;

// These convert between a dtype and its name in a manifest, such as "BF16".
std::string_view name_of(DType dtype) noexcept;
std::optional<DType> dtype_named(std::string_view name) noexcept;

}  // namespace headrace
