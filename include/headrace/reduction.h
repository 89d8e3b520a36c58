// This file lists the ways in which a collective can combine the ranks' elements.
#pragma once

#include <cstdint>

namespace headrace {

// If any input is NaN, `min` and `max` give NaN. An average of integers is rounded toward zero. For
// booleans, `sum` and `max` mean "any", and `product` and `min` mean "all".
enum class Reduction : std::uint8_t { sum, product, min, max, average, bit_and, bit_or, bit_xor };

}  // namespace headrace
