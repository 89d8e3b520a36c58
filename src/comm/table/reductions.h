// How a reduction is made of those that a table of collectives has.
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
  std::size_t width;         // of an element
  bool then_scales = false;  // the result is yet to be multiplied by 1 / ranks
};

// Nothing if only the host can do it as Reduction describes it.
std::optional<ReductionSpec> reduction_spec_for(const hr_collectives& table, DType dtype,
                                                Reduction reduction, int ranks) noexcept;

}  // namespace headrace
