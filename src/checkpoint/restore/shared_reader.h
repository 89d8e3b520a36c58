// Reads each chunk from storage once for the job, however many ranks need it.
#pragma once

#include <functional>
#include <string>

#include "checkpoint/coordinator/coordinator.h"
#include "checkpoint/restore/checkpoint_source.h"

namespace headrace {

// Runs `work`, and then does as `Coordinator::check_all` does with its outcome. All ranks call it.
//
// Meanwhile every Checkpoint::read of `source` is made together with the other ranks. It waits
// until each of them has begun a read of its own or has finished `work`, so they need not make
// the same reads, or as many. A chunk that is in a rank's page cache is read from there.
void share_reads_during(const std::function<void()>& work, CheckpointSource& source,
                        Coordinator& coordinator, const std::string& call,
                        std::optional<std::size_t> memory_budget);

}  // namespace headrace
