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
#include "checkpoint/save/file_set_writer.h"
#include "checkpoint/save/replica_set.h"
#include "checkpoint/save/save_resources.h"
#include "checkpoint/save/write_result.h"
#include "checkpoint/signals/signals.h"
#include "headrace/checkpointer.h"

namespace headrace {

// One rank's part in one save. What it alone holds leaves at once. The rest is compared with the
// other ranks' first, and it writes only its share of that. Rank 0 makes the folder, and commits it
// once every rank has synced its files. Its ops keep it alive.
class Save : public std::enable_shared_from_this<Save> {
 public:
  // All must last until both tasks have ended.
  struct Site {
    Repository& repository;  // only rank 0 changes it
    const CheckpointerOptions& options;
    SaveResources& resources;
    Coordinator& coordinator;  // for the background alone
  };

  struct Tasks {
    Task committed;
    Task tidied;  // old checkpoints, or the remains of this one, are gone
  };

  // Says nothing to the other ranks yet.
  Save(std::int64_t step, Layout layout, SaveOptions given, const Site& site);

  // Blocks while it copies what the caller may change next. A failure stays with the tasks.
  Tasks start();

  // See Checkpointer.
  void fence(std::span<const Stream> streams);
  [[nodiscard]] bool fence_ready(std::chrono::nanoseconds timeout) const;

 private:
  // These three consult the other ranks. Each is called in turn, whatever has failed.
  void divide_replicas();
  void make_folder();
  void commit();

  void start_share();
  [[nodiscard]] Report finish_files();
  [[nodiscard]] std::vector<FileRecord> write_attachments() const;
  void publish(Manifest manifest);
  void await_commit_in_view(std::int64_t sequence);
  [[nodiscard]] std::string call() const;

  const std::int64_t step_;
  const Site site_;
  SaveOptions given_;
  std::optional<TerminationDelay> termination_delay_;  // from `start` until its last op has ended

  std::optional<Batch> own_;
  // With other ranks: the whole state, and those of its tensors that they may hold too.
  std::optional<Layout> whole_;
  std::optional<Replicas> replicas_;
  std::vector<Allotment> allotments_;
  std::optional<Batch> share_;
  Task divided_;
  Task share_started_;
  std::exception_ptr share_failure_;  // on the caller's thread

  Path folder_;
  Task folder_made_;
  std::optional<std::int64_t> committed_;  // its sequence, on rank 0
  std::exception_ptr retention_failure_;
};

// Throws if an attached file's name is not plain, or is one that the checkpoint needs.
void validate_attachments(const std::map<std::string, std::string>& files, const Layout& layout);

}  // namespace headrace
