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
#include "headrace/state.h"
#include "headrace/stream.h"
#include "headrace/task.h"

namespace headrace {

// How a save takes tensors that are on a device.
enum class SnapshotMode : std::uint8_t {
  // Copy on the device what fits in its spare memory; the caller's stream waits for the rest.
  automatic,
  // The same, but fenced tensors that do not fit are offloaded until the fence, and a write to one
  // of those fails the save.
  fenced,
};

struct CheckpointerOptions {
  std::optional<Keep> keep{};  // by default nothing is deleted
  // Host memory for staging, in bytes; by default the size of the state.
  std::optional<std::size_t> memory_budget{};
  // Unless this is false, a process that a launcher started with other ranks must `join` them.
  std::optional<bool> distributed{};
  // Lets this job replace, and `keep` delete, the steps of a run that it did not resume. It also
  // lets `restore` start afresh beside another tool's checkpoints.
  bool overwrite = false;
  SnapshotMode snapshot = SnapshotMode::automatic;
  // Hears the warnings, within a call on the caller's thread. By default they go to stderr.
  std::function<void(const std::string&)> warn{};
  // How long a rank waits for another, also while that is still writing.
  std::chrono::nanoseconds timeout = std::chrono::minutes(10);
  // The signals that `stopping` reports, caught from the constructor on. By default it reports
  // SIGTERM, which is caught from its first call on.
  std::vector<int> signals{};
  DirectoryFormat format = DirectoryFormat::steps;
};

// How the caller uses a device that holds some of the state.
struct DeviceUse {
  Stream stream;  // where it queues its work
  // Memory for a copy of the state. Unless `buffer` is set, the save allocates up to this much
  // itself, and keeps it until the offload ends.
  std::size_t spare_bytes = 0;

  // Those bytes, from a framework's caching allocator: aligned to 16, and ready for work on
  // `stream`. By the time that `save` returns or throws, `offload` has been ordered after every use
  // of them. So record that stream with the allocator, as PyTorch's `record_stream` does, and free
  // the buffer straight after the call. An allocation that needs it then waits for the offload.
  //
  // That takes staging memory for every copy at the call. So the buffer is used only if the state
  // fits in the memory budget, and most of its staging memory is there: see `reserve_staging`.
  void* buffer = nullptr;
  // Where the offload runs; by default on a stream of the checkpointer. It is required with
  // `buffer`, and is read only during the call.
  const Stream* offload = nullptr;
};

struct SaveOptions {
  Metrics metrics{};
  std::map<std::string, std::string> files{};  // stored beside the tensors, by name
  std::vector<DeviceUse> devices{};            // one for each device in the state
  CommitOptions commit{};                      // only rank 0's count
};

// What to do with an entry that differed between ranks, on another number of them.
enum class PerRank : std::uint8_t { first, skip };

struct RestoreOptions {
  std::optional<std::int64_t> step{};         // by default the newest whole checkpoint
  bool strict = true;                         // false takes what matches, and warns of the rest
  std::map<std::string, PerRank> per_rank{};  // by entry; without it, that is a mismatch
  // No other rank takes part, as when one of them only looks. The job counts as resumed only if
  // its next save is at or above the step that it read.
  bool alone = false;
  // The state is not the one that the job trains, but a reference model or the like. A job that has
  // already restored or saved then goes on from where it was.
  bool into_other_objects = false;
  // Restores the checkpoint in this folder of the directory, whatever its name and step.
  std::string folder{};
};

// What to do with one checkpoint. Making a plan changes nothing of the caller's.
struct RestorePlan {
  std::vector<Checkpoint::Target> targets{};
  std::vector<std::string> mismatches{};  // by name; shapes and dtypes are checked for the planner
  std::vector<Stream> streams{};          // the caller's, on each device of the targets
  bool in_place = true;                   // false if all targets are new
  std::function<void()> finish{};         // runs once every target is filled
};
using Planner = std::function<RestorePlan(Checkpoint&)>;

// Saves to and restores from one directory. Its members may be called from any thread.
//
// Once it has joined other ranks, all of them call `save`, `restore`, `ready` and `stopping`, in
// the same order. What one cannot do fails on all, and a save is committed for all or for none.
class Checkpointer {
 public:
  // Touches nothing on disk.
  explicit Checkpointer(const std::filesystem::path& directory, CheckpointerOptions options = {});
  Checkpointer(const Checkpointer&) = delete;
  Checkpointer& operator=(const Checkpointer&) = delete;
  // Finishes the save in flight. A failure that nobody has seen fails the process at exit.
  ~Checkpointer();

  // Makes this one rank's part of a checkpointer that all `peers` share, before its first save.
  // Blocks until all have come.
  void join(std::unique_ptr<Peers> peers);

  // Starts to fault in and pin staging memory, on the device's NUMA node, for saves of which this
  // rank writes `bytes`. The first save is then nearly as cheap as later ones. It never blocks, and
  // may be called again as the state grows. Nobody needs to wait for the task.
  Task reserve_staging(std::size_t bytes, Device device);

  // Saves the state as it is now; the task ends at the commit. Blocks for the previous save, and
  // throws its failure if nobody has seen it. The first save takes the directory's lock.
  Task save(std::int64_t step, State state, SaveOptions options = {});
  // Takes the place of a save that this rank cannot make, so that it fails on the others too.
  void decline(std::int64_t step, const std::string& reason);

  // Call before writing to a fenced tensor. Blocks until those on the host are copied, and orders
  // `streams`, or else the save's own, after the copies of those on a device. A failure stays with
  // the save.
  void fence(std::span<const Stream> streams = {});
  // Blocks for at most `timeout`, and says whether `fence` would now return promptly.
  [[nodiscard]] bool fence_ready(std::chrono::nanoseconds timeout = {}) const;

  // Fills the tensors and trees of `state`, and gives the step: none only on a first run. With no
  // step given, it takes the newest whole checkpoint that no rollback has abandoned, and warns of
  // what it skips. `streams` are the caller's, on each device in the state. Blocks, also for the
  // save in flight.
  std::optional<std::int64_t> restore(State& state, const RestoreOptions& options = {},
                                      const std::vector<Stream>& streams = {});
  // The same for a state of any other form; `planner` sees each checkpoint that is tried.
  std::optional<std::int64_t> restore(const Planner& planner, const RestoreOptions& options = {});

  // Makes the next save continue the checkpoint in `folder`, which the job has read by other means,
  // as a trainer does. The folder may be in any directory.
  void continue_from(const std::filesystem::path& folder);

  // True when a save would not wait for storage on any rank. Blocks for at most `timeout`, and for
  // the other ranks.
  [[nodiscard]] bool ready(std::chrono::nanoseconds timeout = {}) const;
  // The same for this rank alone.
  [[nodiscard]] bool ready_here(std::chrono::nanoseconds timeout = {}) const;
  // True once one of the options' `signals` has come to any rank. Each call installs the handler if
  // it is not in place. `close` removes it, and delivers a signal that no call has reported.
  bool stopping();

  // Committed steps, oldest commit first.
  [[nodiscard]] std::vector<std::int64_t> steps() const;
  // Where a step is, or would be.
  [[nodiscard]] std::filesystem::path path(std::int64_t step) const;
  // Deletes one checkpoint, after the save in flight. Blocks. Only rank 0 acts on it.
  void remove(std::int64_t step);
  // Changes aliases outside a save. The new ones lead to `target`, a step's folder or any file.
  void update_aliases(const AliasUpdate& update, const std::filesystem::path& target = {});

  // Blocks until the save in flight has committed and old checkpoints are gone, and throws a
  // failure that nobody has seen.
  void wait();
  // The same for at most `timeout`; false if the work goes on.
  [[nodiscard]] bool wait_for(std::chrono::nanoseconds timeout);
  // Waits, then gives up the lock, threads and memory, even if it throws. Reading still works.
  void close();

 private:
  struct Impl;
  std::unique_ptr<Impl> impl_;
};

// Blocks for every save in this process, prints each failure that nobody has seen, and says whether
// all was well. It runs by itself at exit; call it before leaving through _exit.
bool finish_saves();

}  // namespace headrace
