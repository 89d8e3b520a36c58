#pragma once

#include <atomic>
#include <cstdint>
#include <mutex>
#include <string>
#include <vector>

#include "checkpoint/coordinator/coordinator.h"
#include "checkpoint/tier/backlog.h"
#include "checkpoint/tier/stored_parts.h"
#include "headrace/checkpointer.h"
#include "runtime/unobserved.h"

namespace headrace {

// What saves and the copy share, from when the job becomes the writer.
struct TierState {
  TierState(Repository& of_directory, const CheckpointerOptions& given)
      : directory(of_directory), options(given), backlog({given.keep, given.overwrite}) {}

  // Records a size that rank 0 has sent, unless a later one has come first.
  void note(BacklogSize size);
  [[nodiscard]] std::size_t backlog_steps() const;

  Repository& directory;  // Only rank 0's copy changes it.
  const CheckpointerOptions& options;
  DirectoryKey key;
  NodeRepository node;
  // Only rank 0 has these two. `leaders` has each rank's leader: see NodeRepository.
  std::vector<int> leaders;
  Backlog backlog;
  // A round of the copy holds this. Another rank may request one at any time.
  std::mutex round_mutex;
  // A pin on a node is not removed while it is on its way to the directory.
  std::mutex pin_mutex;
  // A restore has seen the directory, so the job accepts the commits of others that are there now.
  std::atomic<bool> accepts_directory = false;

 private:
  mutable std::mutex size_mutex_;
  BacklogSize size_;
};

// Joins the ranks' messages that each hold the result of `NodeRepository::pinned_steps`.
std::set<std::int64_t> union_of_pins(const std::vector<std::string>& reports);

// One rank's part in copying steps from the nodes to the directory. Each file is copied by a rank
// of the node that has it, and rank 0 commits the step with its manifest unchanged. One thread may
// use it at a time.
class StepCopier {
 public:
  // `coordinator` must not be one that saves use. All arguments must outlive this object.
  StepCopier(TierState& state, Coordinator& coordinator, UnobservedFailures& damage);

  // Copies steps until the directory has what the job's save of this number made, or something
  // later. All ranks call it together. A damaged step goes to `damage`, and the copy goes on.
  // Returns whether the nodes still have an uncopied step, such as one that it has skipped.
  bool catch_up(std::uint64_t save);

 private:
  struct CopyOrder;
  struct Holdings;
  struct Share;

  CopyOrder agree_on_order(std::uint64_t save);
  void copy(const CopyOrder& order);
  [[nodiscard]] Holdings holdings(const CopyOrder& order) const;

  // Only rank 0 calls these.
  CopyOrder decide_order(std::uint64_t save, const std::set<std::int64_t>& pinned);
  [[nodiscard]] std::vector<std::int64_t> move_pins(const std::set<std::int64_t>& pinned) const;
  void list_directory();
  [[nodiscard]] std::vector<std::string> share_out(const CopyOrder& order,
                                                   const std::vector<std::string>& reports);
  StepMetadata commit(const CopyOrder& order, const std::string& manifest);

  TierState& state_;
  Coordinator& coordinator_;
  UnobservedFailures& damage_;
  Catalog catalog_;
  StoredParts parts_;
};

}  // namespace headrace
