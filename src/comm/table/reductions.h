// This file expresses a reduction in terms of those that a device's collective library offers.
#pragma once

#include <cstddef>
#include <optional>

#include "headrace/collectives.h"
#include "headrace/dtype.h"
#include "headrace/reduction.h"

namespace headrace {

struct ReductionSpec {
  hr_element element;
  hr_operator op;
  std::size_t width;         // This is the size of an element, in bytes.
  bool then_scales = false;  // The result must then be multiplied by 1 / ranks.
};

// Returns the element type and operator that give exactly what Reduction specifies, or nothing if
// no such pair exists. Floats of 8 bits are left out, because only some GPUs reduce them and every
// rank must make the same choice.
std::optional<ReductionSpec> direct_reduction_spec(DType dtype, Reduction reduction) noexcept;

// Returns how the table can do a reduction, or nothing if only the host can do it as Reduction
// specifies.
std::optional<ReductionSpec> reduction_spec_for(const hr_collectives& table, DType dtype,
                                                Reduction reduction, int ranks) noexcept;

}  // namespace headrace
