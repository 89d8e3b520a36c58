#pragma once

#include <cstdint>
#include <exception>
#include <optional>
#include <vector>

#include "checkpoint/repository/catalog.h"
#include "checkpoint/repository/job_history.h"
#include "checkpoint/repository/retention.h"
#include "checkpoint/repository/step_folders.h"

namespace headrace {

// One job's view of a checkpoint directory. It is the only code that commits or deletes steps.
//
// Rank 0 makes these calls for each save, in this order: `check_save`, `begin`, `commit`,
// `apply_aliases_and_retention` and `collect_garbage`. The next `check_save` may run beside the
// last of those. Every call blocks.
class Repository {
 public:
  // Reads and writes nothing on disk.
  Repository(const Path& root, NameFormat names, RetentionPolicy retention);

  [[nodiscard]] const Path& root() const noexcept { return root_; }
  [[nodiscard]] const NameFormat& names() const noexcept { return names_; }
  [[nodiscard]] Path path_of(std::int64_t step) const { return root_ / names_.folder_name(step); }
  // Lists the steps as they are now: see Catalog. Any thread of any rank may call it.
  [[nodiscard]] std::vector<StepInfo> list() const { return Catalog(root_, names_).list(); }
  JobHistory& history() noexcept { return history_; }
  PendingWarnings& warnings() noexcept { return warnings_; }

  // Makes the next commit continue the checkpoint in `folder`, which may be in any directory.
  void continue_from(const Path& folder);
  // Warns if another process holds the lock, since the job's first save may be hours away.
  void warn_if_locked();

  // Returns whether the lock has been lost, so that `check_save` has to run alone to take it again.
  [[nodiscard]] bool has_lost_lock() const { return folders_ && !folders_->lock().is_held(); }
  // Takes the lock, or takes it again if it has been lost.
  void lock();
  // Takes the lock, and refuses a save for any reason that is cheap to check. The commit checks
  // again. A first save that is refused leaves the directory unlocked.
  void check_save(std::int64_t step, const CommitOptions& options);
  // Straight after `check_save`, returns the steps that the commit will delete if no parameter has
  // NaN. It saves itself the listing, and returns none, if the newest step is sure to stay.
  std::vector<std::int64_t> expiring_with(std::int64_t step, const Metrics& metrics,
                                          const CommitOptions& options);
  // Returns a new temporary folder for the step's files.
  Path begin(std::int64_t step) { return folders_->begin(step); }
  // Adds the manifest to the synced files in `temporary`, and commits the folder as that step.
  // Returns the summary, which now has its place in the history.
  StepMetadata commit(const Path& temporary, Manifest manifest, const CommitOptions& options);
  // These are the two halves of `commit`, for a step that is committed in several directories.
  // `place` gives it its place in the history among the `listed` steps, or refuses it. `publish`
  // commits a folder with the text of a manifest that has its place.
  void place(StepMetadata& head, const std::vector<StepInfo>& listed);
  void publish(const Path& temporary, std::int64_t step, std::string_view manifest);
  // After the commit of `head`, updates the aliases, and removes the steps that have expired.
  void apply_aliases_and_retention(const StepMetadata& head, const CommitOptions& options);
  // Removes a step unless it has a pin, and returns whether it could.
  bool expire(std::int64_t step);
  // Deletes the files of removed steps and of failed saves.
  void collect_garbage() { folders_->collect_garbage(); }

  // These two hold the lock for as long as they need it.
  void remove(std::int64_t step);
  void update_aliases(const AliasUpdate& update, const Path& target);

  // These two need no lock, so any thread of any process may call them. They also find the steps of
  // a Hugging Face Trainer, whose own checkpointer is private.
  void pin(std::int64_t step) const;
  void unpin(std::int64_t step) const;

  void unlock() noexcept { folders_.reset(); }

 private:
  template <typename Work>
  void with_lock(const Work& work);
  void guard_last_good(const StepMetadata& head, const std::vector<StepInfo>& listed);
  void record_rollback(const StepMetadata& head, const std::vector<StepInfo>& listed);
  void remove_steps_without_aliases();
  [[nodiscard]] bool is_pinned(std::int64_t step) const;
  [[nodiscard]] std::optional<StepInfo> find(std::int64_t step) const;

  const Storage& storage_;
  const Path root_;
  const NameFormat names_;
  const RetentionPolicy retention_;
  JobHistory history_;
  PendingWarnings warnings_;

  // These belong to the writer.
  std::optional<StepFolders> folders_;
  Catalog catalog_;
  std::int64_t last_step_ = -1;   // The step of the latest save.
  std::int64_t last_branch_ = 0;  // The branch of the latest commit.
};

[[noreturn]] void fail_for_missing(const Path& root, std::int64_t step);

}  // namespace headrace
