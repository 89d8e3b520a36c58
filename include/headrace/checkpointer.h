#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "headrace/checkpoint.h"
#include "headrace/directory_format.h"
#include "headrace/keep.h"
#include "headrace/peers.h"
#include "headrace/save_stats.h"
#include "headrace/state.h"
#include "headrace/stream.h"
#include "headrace/task.h"

namespace headrace {

// How a save copies tensors that are on a device.
enum class SnapshotMode : std::uint8_t {
  // The tensors that fit in spare memory are copied on the device. The caller's stream waits until
  // the rest are on the host.
  automatic,
  // Like `automatic`, but fenced tensors that do not fit are offloaded while the caller computes. A
  // write to one of them before the fence fails the save.
  fenced,
};

struct CheckpointerOptions {
  std::optional<Keep> keep{};  // By default nothing is deleted.
  // The most host memory to use for staging, in bytes. The default is the size of the state.
  std::optional<std::size_t> memory_budget{};
  // Unless this is false, a process that a launcher started with other ranks must `join` them.
  std::optional<bool> distributed{};
  // Lets this job replace, and `keep` delete, the steps of a run that it did not resume. It also
  // lets `restore` start afresh beside another tool's checkpoints.
  bool overwrite = false;
  SnapshotMode snapshot = SnapshotMode::automatic;
  // Receives each warning, during a call on the caller's thread. By default warnings go to stderr.
  std::function<void(const std::string&)> warn{};
  // How long a rank waits for another, including one that is still writing.
  std::chrono::nanoseconds timeout = std::chrono::minutes(10);
  // The signals that `stopping` reports, caught from the constructor on. By default it reports
  // SIGTERM, which is caught from its first call on.
  std::vector<int> signals{};
  DirectoryFormat format = DirectoryFormat::steps;
  // A folder on each node's own disk. If it is set, a save commits there, and is copied to the
  // directory in the background: see docs/local-tier.md. It needs DirectoryFormat::steps.
  std::filesystem::path local{};
  // Takes the files of tensors whose bytes have not changed from earlier steps. If such tensors are
  // on a device, `save` waits for the caller's stream there.
  bool incremental = false;
};

// How the caller uses a device that holds some of the state.
struct DeviceUse {
  Stream stream;  // The stream on which the caller queues its work.
  // Memory for a copy of the state. Unless `buffer` is set, the save allocates up to this much
  // itself, and keeps it until the offload ends.
  std::size_t spare_bytes = 0;

  // The spare memory, if it comes from a framework's caching allocator. It must be aligned to 16
  // bytes and ready for work on `stream`. When `save` returns or throws, `offload` has been ordered
  // after every use of the buffer. So record that stream with the allocator, as PyTorch's
  // `record_stream` does, and free the buffer straight after the call. An allocation that needs the
  // memory then waits for the offload.
  //
  // This needs staging memory for every copy during the call. The buffer is therefore used only if
  // the state fits in the memory budget and most of its staging memory is ready. See
  // `reserve_staging`.
  void* buffer = nullptr;
  // The stream that runs the offload. The default is one of the checkpointer's own. It is required
  // with `buffer`, and the pointer is read only during the call.
  const Stream* offload = nullptr;
  // If this is set, the save calls it whenever it is about to copy so many bytes, and takes the
  // spare memory from the result. So an incremental save gets none for unchanged tensors. It is
  // called only during `save`, on the caller's thread.
  std::function<DeviceUse(std::size_t bytes)> with_buffer{};
};

struct SaveOptions {
  Metrics metrics{};
  std::map<std::string, std::string> files{};  // Files to store beside the tensors, by name.
  std::vector<DeviceUse> devices{};            // One for each device in the state.
  CommitOptions commit{};                      // Only those of rank 0 have an effect.
  std::shared_ptr<SaveStats> stats{};          // If this is set, the save fills it in.
};

// How to restore an entry that differed between ranks, when the number of ranks has changed.
enum class PerRank : std::uint8_t { first, skip };

struct RestoreOptions {
  std::optional<std::int64_t> step{};  // The default is the newest whole checkpoint.
  // If false, the restore takes what matches and warns of the rest.
  bool strict = true;
  // The rule for each entry. An entry that needs a rule and has none is a mismatch.
  std::map<std::string, PerRank> per_rank{};
  // Restores without the other ranks, for example to evaluate on one of them. The job counts as
  // resumed only if its next save is at or above the step that it read.
  bool alone = false;
  // The state is not the one that the job trains, but a reference model or the like. A job that has
  // already restored or saved then goes on from where it was.
  bool into_other_objects = false;
  // Restores the checkpoint in this folder of the directory, whatever its name and step.
  std::string folder{};
  // Lets the tensors of a State have other floating-point types than were saved.
  bool cast = false;
};

// Says how to restore one checkpoint. Making a plan changes nothing in the caller's state.
struct RestorePlan {
  std::vector<Checkpoint::Target> targets{};
  // Problems with names. The library itself checks shapes and dtypes.
  std::vector<std::string> mismatches{};
  std::vector<Stream> streams{};   // The caller's stream on each device of the targets.
  bool in_place = true;            // This is false if all targets are new tensors.
  std::function<void()> finish{};  // This runs when every target has been filled.
};
using Planner = std::function<RestorePlan(Checkpoint&)>;

// Saves to and restores from one directory. Its members may be called from any thread.
//
// After `join`, all ranks must call `save`, `restore`, `ready` and `stopping` in the same order. A
// call that fails on one rank fails on all, and a save is committed for all or for none.
class Checkpointer {
 public:
  // Reads and writes nothing on disk.
  explicit Checkpointer(const std::filesystem::path& directory, CheckpointerOptions options = {});
  Checkpointer(const Checkpointer&) = delete;
  Checkpointer& operator=(const Checkpointer&) = delete;
  // Finishes the save in flight. A failure that was never thrown makes the process exit with an
  // error.
  ~Checkpointer();

  // Makes this object one rank's part of a checkpointer that all `peers` share. Call it before the
  // first save. It blocks until every rank has called it.
  void join(std::unique_ptr<Peers> peers);

  // Starts to fault in and pin staging memory, on the device's NUMA node, for saves of which this
  // rank writes `bytes`. The first save is then nearly as cheap as later ones. It never blocks, and
  // may be called again as the state grows. Nobody needs to wait for the task.
  Task reserve_staging(std::size_t bytes, Device device);

  // Saves the state as it is now, and returns a task that ends at the commit. It first blocks until
  // the previous save has ended, and throws that save's failure unless it has already been thrown.
  // The first save takes the directory's lock.
  Task save(std::int64_t step, State state, SaveOptions options = {});
  // Call this in place of a save that this rank cannot make, so that the save fails on the other
  // ranks too.
  void decline(std::int64_t step, const std::string& reason);

  // Call this before writing to a fenced tensor. It blocks until the fenced host tensors are
  // copied, and orders `streams` after the copies of those on a device. With no streams, it orders
  // those that were given to `save`. A failed copy is reported by the save's task, and not here.
  void fence(std::span<const Stream> streams = {});
  // Blocks for at most `timeout`, and says whether `fence` would now return promptly.
  [[nodiscard]] bool fence_ready(std::chrono::nanoseconds timeout = {}) const;

  // Fills the tensors and trees of `state`, and returns the step, or nothing on a first run. With
  // no step given, it takes the newest whole checkpoint that no rollback has abandoned, and warns
  // of those that it skips. `streams` are the caller's streams, one for each device in the state.
  // It waits for the save in flight, and blocks until the state is filled.
  std::optional<std::int64_t> restore(State& state, const RestoreOptions& options = {},
                                      const std::vector<Stream>& streams = {});
  // Restores a state of any other form. `planner` is called for each checkpoint that is tried.
  std::optional<std::int64_t> restore(const Planner& planner, const RestoreOptions& options = {});

  // Makes the next save continue the checkpoint in `folder`, which the job has read by other means,
  // as a trainer does. The folder may be in any directory.
  void continue_from(const std::filesystem::path& folder);

  // Returns whether a save could start on every rank without waiting for storage. It waits up to
  // `timeout` for that, and then for the answers of the other ranks.
  [[nodiscard]] bool ready(std::chrono::nanoseconds timeout = {}) const;
  // Like `ready`, but for this rank alone.
  [[nodiscard]] bool ready_here(std::chrono::nanoseconds timeout = {}) const;
  // With `local`, these two block for at most `timeout`. The first returns whether the copy to the
  // directory is far enough along for a save, and warns if it is not. The second returns whether
  // the copy has ended, with or without success.
  [[nodiscard]] bool await_backlog(std::chrono::nanoseconds timeout);
  [[nodiscard]] bool await_copy(std::chrono::nanoseconds timeout) const;
  // Returns whether any rank has received one of the options' `signals`. Each call installs the
  // handler if it is not in place. `close` removes the handler, and delivers a signal that no call
  // has reported.
  bool stopping();

  // Returns the committed steps, oldest commit first.
  [[nodiscard]] std::vector<std::int64_t> steps() const;
  // Returns the metrics that each committed step was saved with.
  [[nodiscard]] std::map<std::int64_t, Metrics> metrics() const;
  // Exempts a step from retention, durably and for later jobs too, or ends that. Any rank or other
  // process may call these, since they need no lock. They wait for a save of that step.
  void pin(std::int64_t step);
  void unpin(std::int64_t step);
  // Returns the path of a step's folder, whether or not it exists.
  [[nodiscard]] std::filesystem::path path(std::int64_t step) const;
  // Returns the folder that a save of this job commits the step as. With `local`, it is on the
  // node.
  [[nodiscard]] std::filesystem::path commit_path(std::int64_t step) const;
  // Waits for the save in flight, and deletes one checkpoint. On other ranks than 0 it only waits.
  void remove(std::int64_t step);
  // Changes aliases outside a save. The new ones lead to `target`, a step's folder or any file.
  void update_aliases(const AliasUpdate& update, const std::filesystem::path& target = {});

  // Blocks until the save in flight has committed and old checkpoints are gone, and throws a
  // failure that nobody has seen. With `local`, it also waits for the copy to the directory.
  void wait();
  // Like `wait`, but returns false if the work has not ended within `timeout`.
  [[nodiscard]] bool wait_for(std::chrono::nanoseconds timeout);
  // Calls `wait`, and releases the lock, threads and memory even if that throws. `restore` still
  // works afterwards.
  void close();

 private:
  struct Impl;
  std::unique_ptr<Impl> impl_;
};

// Waits for every save in this process, prints each failure that was never thrown, and returns true
// if there was none. It runs automatically at exit, but not if the process ends through _exit.
bool finish_saves();

}  // namespace headrace
