// Finds the tasks that depend on a running program, to avoid deadlocks inside its operations.
#pragma once

#include <unordered_map>
#include <utility>
#include <vector>

#include "runtime/task_state.h"

namespace headrace {

// Determines which tasks cannot end before the tasks now running on `runs` do. An instance is valid
// only while the scheduler's mutex stays locked.
class Dependents {
 public:
  explicit Dependents(std::vector<const StreamState*> runs) : runs_(std::move(runs)) {}

  // Returns true if `task` is on one of those streams, or waits for one directly or indirectly.
  bool include(const TaskState& task);

 private:
  // Returns the tasks that `task` waits for directly.
  static std::vector<const TaskState*> ahead_of(const TaskState& task);

  std::vector<const StreamState*> runs_;
  std::unordered_map<const TaskState*, bool> known_;
};

}  // namespace headrace
