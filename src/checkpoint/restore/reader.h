#pragma once

#include <cstddef>
#include <optional>
#include <span>

#include "checkpoint/restore/checksummed_file.h"
#include "checkpoint/restore/read_item.h"
#include "headrace/stream.h"

namespace headrace {

struct Wanted {
  const StoredFile* file;
  const Excerpt* excerpt;
};

// Reads, checks and places all of it on several threads, from the page cache where it is there and
// directly from the disk where it is not. Follows our pending ops and the work on `streams`; blocks
// until nothing is in flight, even if it throws.
void read_into_place(std::span<const Wanted> wanted, std::span<const Stream> streams,
                     std::optional<std::size_t> memory_budget);

}  // namespace headrace
