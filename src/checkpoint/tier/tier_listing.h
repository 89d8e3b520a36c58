#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "checkpoint/repository/retention.h"
#include "checkpoint/tier/tier_folder.h"

namespace headrace {

// One commit on the nodes, all of them taken together.
struct LocalStep {
  std::shared_ptr<const StepMetadata> summary;
  Path folder;  // Its folder on one of the nodes.
  // For each file of the manifest, whether some node has it.
  std::vector<std::uint8_t> has_file{};
  // These are the marks that any node has.
  bool committed = false;
  bool copied = false;
  bool damaged = false;
  // The step was made for a directory, or for a part of it, that has since been deleted.
  bool orphaned = false;
  bool pinned = false;
  // The number of the job's save that made the step, or 0 if an earlier job did.
  std::uint64_t save = 0;

  [[nodiscard]] std::int64_t step() const noexcept { return summary->step; }
  [[nodiscard]] std::int64_t sequence() const noexcept { return summary->sequence; }
  [[nodiscard]] bool is_whole() const;
  [[nodiscard]] StepInfo info() const { return {step(), folder, summary}; }
};

// The steps of the directory and of the nodes, and the rules that relate the two. It does no I/O.
struct TierListing {
  std::vector<StepInfo> stored;  // The directory's steps.
  std::vector<LocalStep> local;  // These are in commit order too.

  // Joins the nodes' parts. Without `has_identity`, the directory is not the one that they were
  // made for.
  static TierListing of(std::vector<StepInfo> stored, const std::vector<NodeStep>& parts,
                        bool has_identity);

  [[nodiscard]] LocalStep* find(std::int64_t sequence);
  // Returns the directory's checkpoint with that number, which may be another commit, or null.
  [[nodiscard]] const StepInfo* stored_as(std::int64_t step) const;
  [[nodiscard]] bool is_stored(const LocalStep& step) const;

  // Returns the checkpoints as one directory would list them, if it had received every whole local
  // step that is neither damaged nor orphaned.
  [[nodiscard]] std::vector<StepInfo> merged() const;

  // Returns the local steps that have to be copied, oldest first. They are those that retention
  // would keep with `last=1`, those with a pin, and those that replace one in the directory.
  [[nodiscard]] std::vector<const LocalStep*> awaiting(const RetentionPolicy& retention) const;
};

}  // namespace headrace
