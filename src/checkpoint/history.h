// Choosing and reading a checkpoint among those of a directory.
#pragma once

#include <cstdint>
#include <optional>

#include "checkpoint/council.h"
#include "checkpoint/repository/job_history.h"
#include "headrace/checkpointer.h"
#include "storage/posix_file.h"

namespace headrace {

// See Checkpointer::restore. Rank 0 chooses each checkpoint that is tried, and tells its `history`
// what it has read and found damaged.
std::optional<std::int64_t> restore_from(const Path& root, const Planner& planner,
                                         const RestoreOptions& restore,
                                         const CheckpointerOptions& options, Council& council,
                                         JobHistory& history);

[[noreturn]] void fail_for_missing(const Path& root, std::int64_t step);

}  // namespace headrace
