#pragma once

#include "headrace/task.h"

namespace headrace {

// The process will not exit before `task` has ended, nor with status 0 if it failed unseen.
void check_at_exit(const Task& task);

}  // namespace headrace
