#include "comm/table/reductions.h"

#include <algorithm>
#include <bit>

namespace headrace {
namespace {

struct DTypeMapping {
  DType dtype;
  hr_element element;     // For a complex dtype, this is the type of each half.
  hr_element other_sign;  // Sums and products of this type give the same bits.
};

constexpr DTypeMapping dtype_mappings[] = {
    {DType::boolean, HR_U8, HR_I8}, {DType::u8, HR_U8, HR_I8},       {DType::i8, HR_I8, HR_U8},
    {DType::u32, HR_U32, HR_I32},   {DType::i32, HR_I32, HR_U32},    {DType::u64, HR_U64, HR_I64},
    {DType::i64, HR_I64, HR_U64},   {DType::bf16, HR_BF16, HR_BF16}, {DType::f16, HR_F16, HR_F16},
    {DType::c32, HR_F16, HR_F16},   {DType::f32, HR_F32, HR_F32},    {DType::c64, HR_F32, HR_F32},
    {DType::f64, HR_F64, HR_F64},   {DType::c128, HR_F64, HR_F64},
};

bool is_complex_dtype(DType dtype) { return dtype >= DType::c32 && dtype <= DType::c128; }

std::optional<hr_operator> operator_for(DType dtype, Reduction reduction) {
  using enum Reduction;
  if (dtype == DType::boolean) {
    if (reduction == sum || reduction == max || reduction == bit_or) return HR_MAX;
    if (reduction == product || reduction == min || reduction == bit_and) return HR_MIN;
    return std::nullopt;
  }
  if (reduction == sum) return HR_SUM;
  // Integers are not averaged, because their sum would wrap before the division.
  if (reduction == average && dtype > DType::i64) return HR_AVERAGE;
  if (is_complex_dtype(dtype)) return std::nullopt;
  if (reduction == product) return HR_PRODUCT;
  if (reduction == min) return HR_MIN;
  if (reduction == max) return HR_MAX;
  return std::nullopt;
}

// Returns whether an average may be computed as a sum times 1 / ranks. A sum of F16 overflows long
// before the average would. BF16 has 8 bits of precision, so an inexact 1 / ranks would bias every
// element in the same direction.
bool can_scale_a_sum(hr_element element, int ranks) {
  return element == HR_F32 || element == HR_F64 ||
         (element == HR_BF16 && std::has_single_bit(static_cast<unsigned>(ranks)));
}

}  // namespace

std::optional<ReductionSpec> direct_reduction_spec(DType dtype, Reduction reduction) noexcept {
  const auto* mapping = std::ranges::find(dtype_mappings, dtype, &DTypeMapping::dtype);
  const auto op = operator_for(dtype, reduction);
  if (mapping == std::end(dtype_mappings) || !op) return std::nullopt;
  return ReductionSpec{mapping->element, *op, size_of(dtype) / (is_complex_dtype(dtype) ? 2 : 1)};
}

std::optional<ReductionSpec> reduction_spec_for(const hr_collectives& table, DType dtype,
                                                Reduction reduction, int ranks) noexcept {
  const auto direct = direct_reduction_spec(dtype, reduction);
  if (table.reduces == nullptr || !direct) return std::nullopt;
  const auto has = [&](hr_element as, hr_operator how) { return table.reduces(as, how) != 0; };
  const auto [element, op, width, then_scales] = *direct;
  if (has(element, op)) return direct;
  const hr_element other_sign =
      std::ranges::find(dtype_mappings, dtype, &DTypeMapping::dtype)->other_sign;
  if ((op == HR_SUM || op == HR_PRODUCT) && has(other_sign, op)) {
    return ReductionSpec{other_sign, op, width};
  }
  if (op == HR_AVERAGE && can_scale_a_sum(element, ranks) && has(element, HR_SUM) &&
      has(element, HR_PRODUCT)) {
    return ReductionSpec{element, HR_SUM, width, ranks > 1};
  }
  return std::nullopt;
}

}  // namespace headrace
