#pragma once

#include <cstddef>
#include <optional>
#include <vector>

#include "checkpoint/restore/checkpoint_source.h"

namespace headrace {

// Copies files of a checkpoint, given by their indices, into the folder `to`, and makes them
// durable. Each is written in order, and no byte is written before it has matched its checksum.
// Several files are copied at once, with blocks that together fit in `memory_budget`, unless an
// upload needs more for one part.
void copy_files(CheckpointSource& source, const std::vector<std::size_t>& files, const Path& to,
                std::optional<std::size_t> memory_budget);

}  // namespace headrace
