#pragma once

#include <functional>

#include "headrace/task.h"

namespace headrace {

// Makes the process wait for `task` at exit, and exit with an error if the task has a failure that
// was never thrown.
void check_at_exit(const Task& task);

// While it exists, the exit and `finish_saves` call `finish` before they wait for the tasks. It is
// for a thread that may still start a task.
class ExitHook {
 public:
  explicit ExitHook(std::function<void()> finish);
  ExitHook(const ExitHook&) = delete;
  ExitHook& operator=(const ExitHook&) = delete;
  ~ExitHook();

  static void run_all();

 private:
  const std::function<void()> finish_;
};

}  // namespace headrace
