// The rules by which a state is matched with a checkpoint. The planners of C++ and of Python both
// use them. Planning writes nothing to the state.
#pragma once

#include "headrace/checkpointer.h"

namespace headrace {

// Says how an entry depends on the ranks that saved it.
struct RankDependence {
  bool differs = false;         // the ranks saved different values
  bool is_partitioned = false;  // each saved a part of a whole, so one cannot stand in for another
};

// One entry of the state that a rank wants to restore.
struct EntryRequest {
  std::string name;
  std::string key{};  // the entry's key as the user would write it in `per_rank`
  std::optional<PerRank> per_rank{};
  // Judges the stored entry, and is called only if the number of ranks has changed. Without it,
  // any difference between the ranks counts. Python's excuses buffers and random generators.
  std::function<RankDependence(const Checkpoint::StoredEntry&)> dependence{};
};

// Holds either what to restore, or why the entry does not match. It holds neither if `per_rank`
// says to skip the entry.
struct EntryMatch {
  std::optional<Checkpoint::StoredEntry> stored{};
  std::string mismatch{};  // the rest of a sentence that starts with the entry's name
};

// Decides which stored records `rank` of `ranks` takes for an entry. On the number of ranks that
// saved the checkpoint, each rank takes its own. On another number, all take those of the first
// rank that has the entry, and need a choice in `per_rank` if the ranks differed.
EntryMatch match_entry(Checkpoint& checkpoint, const EntryRequest& request, int rank, int ranks);

// Plans the restore of a C++ State, whose tensors are matched by name.
RestorePlan plan_restore(Checkpoint& checkpoint, State& state, const RestoreOptions& options,
                         int rank, int ranks);

// Checks the targets of any planner's plan. A target that cannot take its stored tensor becomes a
// mismatch, and of several targets with the same memory only the first is kept. If those
// were not tied when they were saved, their stored values are read, and have to be equal.
void check_targets(Checkpoint& checkpoint, RestorePlan& plan);

}  // namespace headrace
