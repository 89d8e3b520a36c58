#pragma once

#include <cstddef>
#include <optional>
#include <span>

#include "checkpoint/restore/coalesced_read.h"

namespace headrace {

// Reads, checks and places all the requested bytes, on several threads. Ranges that are in the page
// cache are read from there, and others directly from the disk. It first waits for the work on
// `streams`, and for pending operations that use the destinations. It blocks until nothing is in
// flight, even if it throws. It skips the chunks in `left_out`.
void read_into_place(std::span<const ReadRequest> requests, std::span<const Stream> streams,
                     std::optional<std::size_t> memory_budget, const ChunkSet& left_out = {});

}  // namespace headrace
