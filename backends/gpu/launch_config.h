// Turns boxes into the pieces that the kernels take, and pieces into a grid. Nothing here calls the
// driver.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "gpu/pieces.h"
#include "headrace/backend.h"

namespace headrace::gpu {

// Converts a box of rank 0.
ContiguousCopy contiguous_copy_of(const hr_box& box);

// Appends the strided copies that make up `box`. There is one, unless the box is large or spans a
// large range of addresses.
void add_strided_copies(const hr_box& box, std::vector<StridedCopy>& out);

// These set each piece's first tile, and return the grid that covers all of the pieces.
Grid arrange(std::span<ContiguousCopy> pieces);
Grid arrange(std::span<FingerprintSpan> pieces);
Grid arrange(std::span<HashSpan> pieces);
Grid arrange(std::span<StridedCopy> pieces, bool in_rounds);

}  // namespace headrace::gpu
