// These waits cost the job time. A timeline shows one only if there was something to wait for.
#pragma once

#include "headrace/stream.h"
#include "headrace/task.h"

namespace headrace {

inline constexpr const char* copy_stall = "copy stall";
inline constexpr const char* fence_stall = "fence stall";
inline constexpr const char* save_stall = "save stall";
inline constexpr const char* storage_stall = "storage stall";

// Blocks until `task` has ended.
void stall_host(const Task& task, const char* name);

// Orders `stream` after `task`. If it cannot be ordered, the host waits instead.
void stall_stream(const Stream& stream, const Task& task, const char* name);

}  // namespace headrace
