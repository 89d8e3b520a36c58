#pragma once

#include <cstddef>
#include <optional>
#include <span>

#include "checkpoint/restore/checkpoint_source.h"
#include "checkpoint/restore/read_item.h"
#include "headrace/stream.h"

namespace headrace {

// Pairs an item with the open file that holds its bytes.
struct ReadRequest {
  const ChecksummedFile* file;
  const ReadItem* item;
};

// Reads, checks and places all the requested bytes, on several threads. Ranges that are in the page
// cache are read from there, and others directly from the disk. It first waits for the work on
// `streams`, and for pending operations that use the destinations. It blocks until nothing is in
// flight, even if it throws.
void read_into_place(std::span<const ReadRequest> requests, std::span<const Stream> streams,
                     std::optional<std::size_t> memory_budget);

}  // namespace headrace
