#pragma once

#include "headrace/task.h"

namespace headrace {

// Makes the process wait for `task` at exit, and exit with an error if the task has a failure that
// was never thrown.
void check_at_exit(const Task& task);

}  // namespace headrace
