// Detects strided tensors that share memory.
#pragma once

#include <span>

#include "headrace/tensor.h"

namespace headrace {

// Returns true if two elements of `tensor` may have the same address, as in an expanded tensor.
bool overlaps_itself(const Tensor& tensor);

// Throws if a destination overlaps itself, another destination, or a source on the same device.
// Views that interleave without sharing a byte, such as two columns of one matrix, are accepted.
void refuse_overlap(std::span<const Tensor> dst, std::span<const Tensor> src);

}  // namespace headrace
