#include "runtime/dependency_tracker.h"

#include <utility>

namespace headrace {

TaskPtr DependencyTracker::Pending::task_if_relevant() const {
  TaskPtr found = task.lock();
  const bool over =
      !found || (found->phase == TaskState::Phase::ended && (!found->failure || found->reported));
  return over || (access.reads.empty() && access.writes.empty()) ? nullptr : found;
}

std::vector<Dependency> DependencyTracker::add(const TaskPtr& task, Access access, bool is_nested) {
  if (access.reads.empty() && access.writes.empty()) return {};
  auto found = scan(access, !is_nested);
  if (adds_until_pruning_-- == 0) prune();
  const auto pending = std::make_shared<Pending>(task, std::move(access), is_nested);
  readers_.add(pending->access.reads.bounds(), pending);
  writers_.add(pending->access.writes.bounds(), pending);
  return found;
}

std::vector<Dependency> DependencyTracker::scan(Access& access, bool supersede) {
  std::vector<Dependency> found;
  ++scans_;
  const auto check_conflict = [&](const std::shared_ptr<Pending>& earlier) {
    TaskPtr task = earlier->task_if_relevant();
    if (!task) return true;
    if (std::exchange(earlier->last_scan, scans_) == scans_) return false;

    auto& [reads, writes] = earlier->access;
    const bool consumes = access.reads.intersects(writes);
    if (!consumes && !access.writes.intersects(writes) && !access.writes.intersects(reads)) {
      return false;
    }
    found.push_back({std::move(task), consumes});
    // The new task supersedes the earlier one if it overwrites all of its output: whatever
    // conflicts with that output now waits for the new task. Removing the earlier task keeps a long
    // chain of copies between the same buffers linear. It also keeps that task's failure from
    // reaching readers of the new contents.
    if (!supersede || earlier->is_nested || !access.writes.covers(writes)) return false;
    writes = {};
    if (access.reads.covers(reads) || access.writes.covers(reads)) reads = {};
    return reads.empty();
  };
  writers_.visit(access.reads.bounds(), check_conflict);
  writers_.visit(access.writes.bounds(), check_conflict);
  readers_.visit(access.writes.bounds(), check_conflict);
  return found;
}

void DependencyTracker::prune() {
  adds_until_pruning_ = min_adds_between_prunings;
  const auto is_over = [this](const std::shared_ptr<Pending>& pending) {
    if (!pending->task_if_relevant()) return true;
    ++adds_until_pruning_;  // This keeps the amortized cost of an add constant.
    return false;
  };
  readers_.visit({0, UINTPTR_MAX}, is_over);
  writers_.visit({0, UINTPTR_MAX}, is_over);
}

}  // namespace headrace
