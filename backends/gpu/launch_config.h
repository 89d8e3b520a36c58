// Turns boxes into the pieces that the kernels take, and pieces into a grid. It calls no driver.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "gpu/pieces.h"
#include "headrace/backend.h"

namespace headrace::gpu {

// For a box of rank 0.
ContiguousCopy contiguous_copy_of(const hr_box& box);

// Adds the lattices that make up `box`: one, unless it is large or reaches far.
void add_strided_copies(const hr_box& box, std::vector<StridedCopy>& out);

// These set each piece's first tile.
Grid arrange(std::span<ContiguousCopy> pieces);
Grid arrange(std::span<FingerprintSpan> pieces);
Grid arrange(std::span<StridedCopy> pieces, bool in_rounds);

}  // namespace headrace::gpu
