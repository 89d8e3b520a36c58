// Runs batches of copies and fingerprints, choosing between the copy engines and the kernels. Call
// these functions inside Context::enter.
#pragma once

#include <cstdint>
#include <span>

#include "gpu/context.h"
#include "headrace/backend.h"

namespace headrace::gpu {

void copy_boxes(Context& context, Handle stream, hr_direction direction,
                std::span<const hr_box> boxes);

void fingerprint(Context& context, Handle stream, std::span<const hr_span> spans,
                 std::uint64_t* sums);
void hash(Context& context, Handle stream, std::span<const hr_span> spans, hr_hash* hashes);

}  // namespace headrace::gpu
