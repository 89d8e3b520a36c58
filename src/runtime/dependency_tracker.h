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

// What pending tasks touch. A failed writer stays until its failure is reported or its last handle
// is dropped, so whether a reader fails with it does not depend on timing. Not thread-safe.
class DependencyTracker {
 public:
  // The tasks that `access` has to follow.
  std::vector<Dependency> find(Access& access) { return scan(access, false); }
  // The same, and records that `task` makes this access. One that is `out_of_turn` may not follow
  // all that it is given here, nor be followed by all that is given it.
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
  // Forgets the ended tasks that no later access has come across.
  void prune();

  RangeIndex<std::shared_ptr<Pending>> readers_;
  RangeIndex<std::shared_ptr<Pending>> writers_;
  std::uint64_t scans_ = 0;
  std::size_t adds_until_pruning_ = min_adds_between_prunings;
};

}  // namespace headrace
