// The state that Checkpointer's calls share.
#pragma once

#include <atomic>
#include <mutex>
#include <utility>

#include "base/errors.h"
#include "checkpoint/save/save_operation.h"
#include "checkpoint/save/stall.h"
#include "checkpoint/tier/local_tier.h"
#include "headrace/checkpointer.h"

namespace headrace {

struct Checkpointer::Impl {
  Impl(Path directory, CheckpointerOptions given)
      : root(std::move(directory)),
        options(std::move(given)),
        repository(
            root, NameFormat(options.format),
            {options.keep, options.overwrite, options.format == DirectoryFormat::hugging_face}) {
    if (!options.signals.empty()) listener = std::make_unique<SignalListener>(options.signals);
    if (!options.local.empty()) tier.emplace(repository, options);
    if (options.incremental) reuse.emplace(repository.warnings());
  }

  struct InFlight {
    std::weak_ptr<SaveOperation> save;
    std::int64_t step = -1;
    Task committed;
    // A task stays here until it has succeeded or its failure has been thrown.
    std::vector<Task> unreported;
  };

  // A forked child has no save in flight, and may not take its parent's mutex.
  InFlight in_flight() const {
    if (owner_process.inherited()) return {};
    const std::scoped_lock lock(mutex);
    return current;
  }

  void settle() const {
    for (const Task& task : in_flight().unreported) stall_host(task, storage_stall);
  }

  // Waits for the save in flight only if it is of this step, since its retention could otherwise
  // delete the step meanwhile.
  void await_save_of(std::int64_t step) {
    const InFlight latest = in_flight();
    if (latest.step != step) return;
    stall_host(latest.committed, storage_stall);
    report();
  }

  void report() {
    if (owner_process.inherited()) return;
    const std::scoped_lock lock(mutex);
    std::erase_if(current.unreported,
                  [](const Task& task) { return task.done() && !task.unreported_failure(); });
    for (const Task& task : current.unreported) {
      if (task.unreported_failure()) task.wait();
    }
  }

  // A forked child has no part in the copy.
  LocalTier* own_tier() { return tier && !owner_process.inherited() ? &*tier : nullptr; }

  // The ranks compare this text, so they also find out if only some of them have a tier.
  [[nodiscard]] std::string save_call(std::int64_t step) const {
    return text("save of step ", step, tier ? " with a local tier" : "");
  }

  [[nodiscard]] std::vector<StepInfo> list() const {
    return tier ? tier->list() : repository.list();
  }

  // Throws the oldest failure of a save, or else of the copy that follows the saves.
  void report_next() {
    report();
    if (own_tier() != nullptr) tier->report();
  }

  void report_all() {
    report_next();
    deliver_warnings();
  }

  void refuse_forked_child() const {
    if (!owner_process.inherited()) return;
    fail(Kind::invalid, "the checkpointer of ", root.native(),
         " belongs to the parent process; make a new checkpointer in this one");
  }

  [[nodiscard]] std::unique_lock<std::mutex> lock_for_writing() {
    refuse_forked_child();
    std::unique_lock lock(write_mutex);
    if (closed)
      fail(Kind::invalid, "the checkpointer of ", root.native(),
           " is closed; make a new one to save again");
    return lock;
  }

  void deliver_warnings() {
    if (!owner_process.inherited()) repository.warnings().deliver(options.warn);
  }

  // Returns the lock that is held during each call that all ranks make together.
  [[nodiscard]] std::unique_lock<std::mutex> lock_for_collective();

  bool any_rank(const char* call, bool yes) {
    if (!joined) return yes;
    const auto lock = lock_for_collective();
    return foreground.check_all(call, {}, yes);
  }

  // Lets an incremental job reuse the files of the steps that are where it commits.
  void adopt_files(std::optional<std::int64_t> step) {
    if (!reuse || owner_process.inherited()) return;
    const auto list_steps = [this] { return tier ? tier->list_on_node() : repository.list(); };
    reuse->adopt(list_steps, step, foreground.rank(), foreground.size());
  }

  // Returns rank 0's answer on every rank.
  StepNeighbours neighbours(std::int64_t step, const SaveOptions& given);
  void report_at_close();
  void release(bool retries_copy = false);

  const OwnerProcess owner_process;
  const Path root;
  const CheckpointerOptions options;
  Repository repository;
  std::optional<LocalTier> tier;

  std::mutex write_mutex;  // This is held during a save, a removal or a close.
  std::atomic<bool> closed = false;
  StagingMemory staging{options.memory_budget};
  std::optional<SaveResources> resources;  // These exist from the first save until the close.
  Coordinator background;
  std::optional<ReuseHistory> reuse;  // Only an incremental checkpointer has one.

  std::atomic<bool> joined = false;
  std::mutex collective_mutex;
  Coordinator foreground;  // This outlives `close`, because `restore` still works then.

  mutable std::mutex mutex;  // This is never held during a wait.
  InFlight current;
  std::unique_ptr<SignalListener> listener;
  bool terminated = false;
};

}  // namespace headrace
