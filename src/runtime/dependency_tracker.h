// Derives the dependencies between tasks from the memory that they read and write.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

#include "runtime/range_index.h"
#include "runtime/range_set.h"
#include "runtime/task_state.h"

namespace headrace {

struct Access {
  RangeSet reads;
  RangeSet writes;
};

// Records the memory that pending tasks access. A failed writer stays until its failure is reported
// or its last handle is dropped, so whether a reader fails with it does not depend on timing. This
// class is not thread-safe.
class DependencyTracker {
 public:
  // Returns the tasks that `access` has to wait for.
  std::vector<Dependency> find(Access& access) { return scan(access, false); }
  // Returns what `find` does, and records that `task` makes this access. A nested task is one
  // submitted inside an operation of a host program. The scheduler may drop dependencies to and
  // from it, so it neither supersedes earlier tasks nor is superseded.
  std::vector<Dependency> add(const TaskPtr& task, Access access, bool is_nested = false);

 private:
  struct Pending {
    std::weak_ptr<TaskState> task;
    Access access;
    bool is_nested = false;
    std::uint64_t last_scan = 0;

    [[nodiscard]] TaskPtr task_if_relevant() const;
  };

  static constexpr std::size_t min_adds_between_prunings = 16;

  std::vector<Dependency> scan(Access& access, bool supersede);
  // Removes the ended tasks that no later scan has removed.
  void prune();

  RangeIndex<std::shared_ptr<Pending>> readers_;
  RangeIndex<std::shared_ptr<Pending>> writers_;
  std::uint64_t scans_ = 0;
  std::size_t adds_until_pruning_ = min_adds_between_prunings;
};

}  // namespace headrace
