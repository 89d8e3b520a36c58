#pragma once

#include <unordered_map>
#include <utility>
#include <vector>

#include "runtime/task_state.h"

namespace headrace {

// Tells which tasks cannot end before the running tasks of some streams do. Use it under the
// scheduler's mutex, and only for as long as that is held.
class Dependents {
 public:
  explicit Dependents(std::vector<const StreamState*> runs) : runs_(std::move(runs)) {}

  bool include(const TaskState& task);

 private:
  // What `task` waits for directly.
  static std::vector<const TaskState*> ahead_of(const TaskState& task);

  std::vector<const StreamState*> runs_;
  std::unordered_map<const TaskState*, bool> known_;
};

}  // namespace headrace
