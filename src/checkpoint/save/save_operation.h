#pragma once

#include <chrono>
#include <cstdint>
#include <exception>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "checkpoint/coordinator/coordinator.h"
#include "checkpoint/repository/repository.h"
#include "checkpoint/save/replica_set.h"
#include "checkpoint/save/save_resources.h"
#include "checkpoint/save/save_tier.h"
#include "checkpoint/save/state_writer.h"
#include "checkpoint/save/write_result.h"
#include "checkpoint/signals/signals.h"
#include "headrace/checkpointer.h"

namespace headrace {

// One rank's part in one save. Tensors that only this rank holds are written at once. The others
// are first compared between the ranks, and each rank writes its share of them. Rank 0 makes the
// folder, and commits it when every rank has synced its files. The queued ops keep this object
// alive.
class SaveOperation : public std::enable_shared_from_this<SaveOperation> {
 public:
  // These objects must live until both tasks have ended.
  struct SaveContext {
    Repository& repository;  // Only rank 0 changes it.
    const CheckpointerOptions& options;
    SaveResources& resources;
    Coordinator& coordinator;       // Only background threads use it.
    SaveTier* tier = nullptr;       // If this is set, the save commits there instead.
    ReuseHistory* reuse = nullptr;  // This is null unless the save is incremental.
  };

  struct Tasks {
    Task committed;
    Task cleaned_up;  // Ends when old checkpoints, or the files of a failed save, are deleted.
  };

  // Prepares the save without contacting the other ranks.
  SaveOperation(std::int64_t step, SavePlan plan, SaveOptions given, const SaveContext& context);

  // Starts the save, and blocks while it copies the tensors that the caller may change next. The
  // tasks report any failure.
  Tasks start();

  // These two do what the methods of Checkpointer do.
  void fence(std::span<const Stream> streams);
  [[nodiscard]] bool fence_ready(std::chrono::nanoseconds timeout) const;

  [[nodiscard]] const SaveOptions& options() const noexcept { return save_options_; }
  [[nodiscard]] SaveStats& stats() const noexcept { return *save_options_.stats; }

 private:
  // These three exchange messages with the other ranks, so all are called, in this order, even
  // after a failure.
  void assign_replicas();
  void make_folder();
  void finish_save();

  [[nodiscard]] StateWriter::Context writer_context() const;
  [[nodiscard]] std::vector<std::uint32_t> claimed_replicas() const;
  void start_replica_writes();
  void record_for_reuse(bool is_committed);
  [[nodiscard]] Parts finish_files();
  [[nodiscard]] FileRecord write_attachment(const std::string& name,
                                            const std::string& content) const;
  [[nodiscard]] std::vector<FileRecord> write_attachments() const;
  void add_late_files(Manifest& manifest);
  void commit_on_rank_zero(Manifest manifest);
  void commit_in_tier();
  void wait_for_visible_commit(std::int64_t sequence);
  [[nodiscard]] std::string call() const;

  const std::int64_t step_;
  const SaveContext context_;
  SaveOptions save_options_;
  // SIGTERM is delayed from `start` until the last op has ended.
  std::optional<TerminationDelay> termination_delay_;

  std::optional<StateWriter> unique_writer_;
  // A save on several ranks also has the plan of the whole state, and the tensors that other ranks
  // may hold too.
  std::optional<SavePlan> full_plan_;
  std::optional<ReplicaSet> replicas_;
  std::vector<WriteAssignment> assignments_;
  std::optional<StateWriter> replica_writer_;
  Task replicas_assigned_;
  Task replica_writes_started_;
  // A failure on the caller's thread.
  std::exception_ptr replica_write_failure_;

  Path folder_;
  Task folder_made_;
  // The sequence number of the commit, which only rank 0 knows.
  std::optional<std::int64_t> committed_;
  std::exception_ptr retention_failure_;
};

// Throws if an attached file's name is not plain, or is one that the checkpoint needs.
void validate_attachments(const std::map<std::string, std::string>& files, const SavePlan& plan,
                          bool alone, bool is_incremental);

}  // namespace headrace
