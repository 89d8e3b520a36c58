#pragma once

#include <cstdint>
#include <map>
#include <mutex>
#include <optional>
#include <set>
#include <vector>

#include "checkpoint/repository/catalog.h"

namespace headrace {

// Tracks which checkpoint a job's next commit continues, and decides whether the job may make that
// commit. Only the object on rank 0 is used. It is thread-safe.
class JobHistory {
 public:
  JobHistory(Path root, bool overwrite) : root_(std::move(root)), overwrite_(overwrite) {}

  // A checkpoint that the job has read, and what the directory held at the time.
  struct ReadCheckpoint {
    History history{};        // This is empty if there was no checkpoint.
    std::int64_t newest = 0;  // The sequence of the directory's newest commit.
  };

  // The job continues this checkpoint. If the restore filled other objects than those that the job
  // trains, such as a reference model, it counts as a load.
  void restored(ReadCheckpoint reading, bool into_other_objects = false);
  // The job continues this checkpoint if its next save says so: see `adopt_load`.
  void loaded(ReadCheckpoint reading);
  void found_damaged(const CheckpointId& id);

  // Returns the history that the next commit continues, as of the latest `check_save`.
  [[nodiscard]] History parent() const;
  // Returns whether the job has yet to commit, or has read a checkpoint since it did. Only
  // `check_save` can then tell what its next save continues.
  [[nodiscard]] bool needs_parent_check() const;
  // Throws unless the job may save `step` into a directory that holds `listed`.
  void check_save(std::int64_t step, const std::vector<StepInfo>& listed);
  // Checks the save once more, and gives `summary` its place in the history.
  void assign_history(StepMetadata& summary, const std::vector<StepInfo>& listed);
  void committed(const StepMetadata& summary);

 private:
  // The caller of these must hold the mutex.
  void resume(ReadCheckpoint reading);
  void adopt_load(std::int64_t step);
  void check(std::int64_t step, const std::vector<StepInfo>& listed) const;
  void refuse_other_writer(const std::vector<StepInfo>& listed) const;
  void refuse_earlier_run(std::int64_t step, const std::vector<StepInfo>& listed) const;

  const Path root_;
  const bool overwrite_;

  mutable std::mutex mutex_;
  History parent_;
  bool has_resumed_ = false;
  // This job committed the parent, and has read no other checkpoint since.
  bool parent_is_own_ = false;
  // The newest sequence in the directory at the latest restore or commit.
  std::optional<std::int64_t> newest_seen_;
  // The checkpoints that were loaded since the last save, by step.
  std::map<std::int64_t, ReadCheckpoint> loads_;
  std::set<std::int64_t> own_steps_;
  std::set<CheckpointId> damaged_;
};

}  // namespace headrace
