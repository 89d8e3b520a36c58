#include "headrace/dtype.h"

#include <array>

namespace headrace {
namespace {

struct DTypeInfo {
  std::string_view name;
  std::size_t size;
};

// The entries are in the order of the DType enumeration.
constexpr auto dtype_infos = std::to_array<DTypeInfo>({
    {"BOOL", 1},        {"U8", 1},      {"I8", 1},      {"U16", 2},     {"I16", 2},
    {"U32", 4},         {"I32", 4},     {"U64", 8},     {"I64", 8},     {"F16", 2},
    {"BF16", 2},        {"F32", 4},     {"F64", 8},     {"C32", 4},     {"C64", 8},
    {"C128", 16},       {"F8_E4M3", 1}, {"F8_E5M2", 1}, {"F8_E8M0", 1}, {"F8_E4M3FNUZ", 1},
    {"F8_E5M2FNUZ", 1}, {"F4X2", 1},
});
static_assert(dtype_infos.size() == static_cast<std::size_t>(DType::f4x2) + 1);

}  // namespace

std::size_t size_of(DType dtype) noexcept {
  return dtype_infos[static_cast<std::size_t>(dtype)].size;
}

std::string_view name_of(DType dtype) noexcept {
  return dtype_infos[static_cast<std::size_t>(dtype)].name;
}

std::optional<DType> dtype_named(std::string_view name) noexcept {
  for (std::size_t i = 0; i < dtype_infos.size(); ++i) {
    if (dtype_infos[i].name == name) return static_cast<DType>(i);
  }
  return std::nullopt;
}

}  // namespace headrace
