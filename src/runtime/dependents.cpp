#include "runtime/dependents.h"

#include <algorithm>
#include <iterator>

namespace headrace {

bool Dependents::include(const TaskState& task) {
  if (runs_.empty()) return false;
  // The search is depth first, with an explicit stack, since a long queue would overflow the
  // thread's stack.
  std::vector<const TaskState*> path{&task};
  while (!path.empty()) {
    const TaskState* top = path.back();
    bool held = top->stream && std::ranges::count(runs_, top->stream.get()) > 0;
    const TaskState* unknown = nullptr;
    for (const TaskState* ahead : held ? decltype(path)() : ahead_of(*top)) {
      const auto found = known_.find(ahead);
      if (found == known_.end()) unknown = ahead;
      held = held || (found != known_.end() && found->second);
    }
    if (!held && unknown != nullptr) {
      path.push_back(unknown);
    } else {
      known_[top] = held;
      path.pop_back();
    }
  }
  return known_[&task];
}

std::vector<const TaskState*> Dependents::ahead_of(const TaskState& task) {
  std::vector<const TaskState*> ahead;
  if (task.phase != TaskState::Phase::waiting) return ahead;
  for (const Dependency& each : task.dependencies) ahead.push_back(each.task.get());
  const auto& queue = task.stream->waiting;
  const auto place = std::ranges::find(queue, &task, &TaskPtr::get);
  if (place != queue.end() && place != queue.begin()) ahead.push_back(std::prev(place)->get());
  return ahead;
}

}  // namespace headrace
