#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>
#include <exception>
#include <mutex>
#include <string>
#include <vector>

#include "base/process.h"
#include "checkpoint/save/save_tier.h"
#include "checkpoint/tier/copy_queue.h"
#include "checkpoint/tier/tier_reader.h"

namespace headrace {

// A checkpointer's tier on each node's own disk: see docs/local-tier.md. A step gets its place in
// the directory's history on rank 0, is committed by a Repository on each node, and is later
// copied with the same manifest.
//
// The job becomes the writer of both places at its first save, or at a restore that finds steps to
// copy. From then on only the copy touches the directory. All ranks call the members that take a
// coordinator.
class LocalTier final : public SaveTier {
 public:
  // Reads and writes nothing on disk. Both arguments must outlive it.
  LocalTier(Repository& directory, const CheckpointerOptions& options);

  // Blocks for at most `timeout`, and returns whether the backlog lets a save begin. With
  // `says_why`, it adds a warning if that save has to wait.
  bool has_room(std::chrono::nanoseconds timeout, bool says_why);
  // The first exchange of a save, which fails on all ranks if any passes a `failure`. It waits for
  // the copy if the save has to, and then throws the copy's failure.
  void admit(std::int64_t step, const std::exception_ptr& failure, Coordinator& coordinator,
             const std::string& call);
  // On rank 0, throws if the history refuses the save.
  void check_save(std::int64_t step);
  // One of these two follows `admit`. A first save that is refused leaves both places unlocked.
  void save_started(const Task& committed, std::shared_ptr<TerminationDelay> delay);
  void save_refused() noexcept;

  Path make_folders(std::int64_t step, const std::function<void()>& ready, Coordinator& coordinator,
                    const std::string& call) override;
  std::int64_t place(Manifest manifest) override;
  std::exception_ptr commit(const Path& folder, Coordinator& coordinator,
                            const std::string& call) override;
  void clean_up() override { state_.node.end_save(); }

  // Takes note of what a restore by all ranks has found. With `may_write`, it starts to copy the
  // steps that a killed job has left.
  void restored(const TierReader& reader, bool may_write, Coordinator& coordinator);

  // Returns the task that ends when the copy has caught up or failed.
  [[nodiscard]] Task copy() const { return queue_.last(); }
  // Blocks for at most `timeout`, and returns whether the copy has ended. It first has a failed
  // copy tried once more, and a step copied that any rank has pinned.
  bool finish_copy(std::chrono::nanoseconds timeout);
  void raise_failed_step() { queue_.raise_failed_step(); }
  // Throws the error about a step that was not copied, or the copy's failure if it has ended
  // without catching up.
  void report();
  // Waits for the copy, and releases both places. With `retries`, it first has a failed copy
  // tried once more.
  void release(bool retries) noexcept;

  // These need no other rank. The caller of the last three must keep saves from running.
  [[nodiscard]] std::vector<StepInfo> list() const;
  [[nodiscard]] std::vector<StepInfo> list_on_node() const;
  [[nodiscard]] Path path_of(std::int64_t step) const { return state_.node.path_of(step); }
  void pin(std::int64_t step);
  void unpin(std::int64_t step);
  void remove(std::int64_t step, int rank);

 private:
  void become_writer(Coordinator& coordinator);
  [[nodiscard]] bool is_uncopied(std::int64_t step) const;
  [[nodiscard]] TierReader::Findings findings() const;

  TierState state_;
  CopyQueue queue_{state_};
  std::atomic<bool> is_writer_ = false;
  std::atomic<bool> is_retrying_ = false;
  std::atomic<std::uint64_t> saves_ = 0;
  std::atomic<std::uint64_t> warned_save_ = 0;

  const OwnerProcess owner_process_;
  mutable std::mutex findings_mutex_;
  TierReader::Findings findings_;  // Those of the latest restore by all ranks.

  // What rank 0 has placed, until it is committed.
  struct Placed {
    StepMetadata summary;
    std::string manifest;
    std::string metadata;
  } placed_;
};

// Returns the absolute path of `options.local`. Throws if it cannot be the tier of `directory`.
Path checked_local_folder(const Path& directory, const CheckpointerOptions& options);
// Throws if the commit needs what only the trainers' formats have, which the copy would leave out.
void refuse_trainer_options(const CommitOptions& options);

}  // namespace headrace
