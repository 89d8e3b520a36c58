#include "headrace/checkpointer.h"

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <mutex>
#include <tuple>
#include <utility>

#include "base/errors.h"
#include "base/launcher_env.h"
#include "base/rank_owner.h"
#include "checkpoint/repository/retention.h"
#include "checkpoint/restore/restore_operation.h"
#include "checkpoint/restore/restore_plan.h"
#include "checkpoint/save/save_operation.h"
#include "checkpoint/save/stall.h"
#include "checkpoint/signals/exit_check.h"
#include "checkpoint/signals/signals.h"
#include "runtime/operation_scope.h"
#include "storage/mount.h"
#include "trace/timeline.h"

namespace headrace {
namespace {

constexpr std::size_t smallest_budget = 64 << 10;

constexpr const char* all_ranks_advice =
    "; every rank has to make this call, unless the checkpointer is made with distributed=False";

// Each would otherwise take itself for the whole job.
void refuse_lone_rank() {
  if (const auto launch = multi_rank_launcher_env()) {
    fail(Kind::invalid, "this job has ", launch->ranks, " ranks (", launch->variable,
         "), and the checkpointer cannot reach the others: initialize torch.distributed first (in "
         "C++, call join), or pass distributed=False to save from this process alone");
  }
}

}  // namespace

struct Checkpointer::Impl {
  Impl(Path directory, CheckpointerOptions given)
      : root(std::move(directory)),
        options(std::move(given)),
        repository(
            root, NameFormat(options.format),
            {options.keep, options.overwrite, options.format == DirectoryFormat::hugging_face}) {
    if (!options.signals.empty()) listener = std::make_unique<SignalListener>(options.signals);
  }

  struct InFlight {
    std::weak_ptr<Save> save;
    Task committed;
    std::vector<Task> unreported;  // each task, until it has ended well or its failure was thrown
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

  void report() {
    if (owner_process.inherited()) return;
    const std::scoped_lock lock(mutex);
    std::erase_if(current.unreported,
                  [](const Task& task) { return task.done() && !task.unreported_failure(); });
    for (const Task& task : current.unreported) {
      if (task.unreported_failure()) task.wait();
    }
  }

  void refuse_forked_child() const {
    if (!owner_process.inherited()) return;
    fail(Kind::invalid, "the checkpointer of ", root.native(), " belongs to the parent process");
  }

  [[nodiscard]] std::unique_lock<std::mutex> lock_for_writing() {
    refuse_forked_child();
    std::unique_lock lock(writing);
    if (closed) fail(Kind::invalid, "the checkpointer of ", root.native(), " is closed");
    return lock;
  }

  void deliver_warnings() {
    if (!owner_process.inherited()) repository.warnings().deliver(options.warn);
  }

  // Held through each call that all ranks make.
  [[nodiscard]] std::unique_lock<std::mutex> lock_for_meeting() {
    if (joined) refuse_forked_child();
    if (!joined && options.distributed != false) refuse_lone_rank();
    return joined ? std::unique_lock(meeting) : std::unique_lock<std::mutex>();
  }

  bool any_rank(const char* call, bool yes) {
    if (!joined) return yes;
    const auto lock = lock_for_meeting();
    return foreground.agree(call, {}, yes);
  }

  void release() {
    const std::scoped_lock lock(writing);
    closed = true;
    settle();
    resources.reset();
    repository.unlock();
    staging.close();
    background = {};
    std::unique_lock state_lock(mutex);
    terminated = terminated || (listener && !joined && listener->received());
    const auto last =
        std::move(listener);  // it may wait for saves as it goes, so not under `mutex`
    state_lock.unlock();
    restore_signal_handlers();
  }

  const OwnerProcess owner_process;
  const Path root;
  const CheckpointerOptions options;
  Repository repository;

  std::mutex writing;  // held through a save, a removal or a close
  std::atomic<bool> closed = false;
  StagingMemory staging{options.memory_budget};
  std::optional<SaveResources> resources;  // from the first save until the close
  Coordinator background;

  std::atomic<bool> joined = false;
  std::mutex meeting;
  Coordinator foreground;  // it stays after `close`, for restoring

  mutable std::mutex mutex;  // never held while blocked
  InFlight current;
  std::unique_ptr<SignalListener> listener;
  bool terminated = false;
};

Checkpointer::Checkpointer(const std::filesystem::path& directory, CheckpointerOptions options) {
  if (directory.empty() || directory.native().find('\0') != std::string::npos) {
    fail(Kind::invalid, "the directory's name is empty, or holds a null character");
  }
  refuse_url(directory);
  if (options.keep) validate(*options.keep);
  if (options.memory_budget && *options.memory_budget < smallest_budget) {
    fail(Kind::invalid, "the memory budget is in bytes, and must be at least ", smallest_budget);
  }
  if (options.timeout.count() <= 0) fail(Kind::invalid, "the timeout must be positive");
  const Path root = absolute(directory);  // the process may change its folder later
  impl_ =
      std::make_unique<Impl>(root.has_filename() ? root : root.parent_path(), std::move(options));
}

Checkpointer::~Checkpointer() {
  if (impl_->owner_process.inherited()) {
    std::ignore = impl_.release();  // its threads and its lock stayed in the parent
  } else {
    impl_->release();
    impl_->repository.warnings().deliver({});  // the caller's sink may be gone by now
  }
}

void Checkpointer::join(std::unique_ptr<Peers> peers) {
  Impl& self = *impl_;
  const std::scoped_lock lock(self.writing, self.meeting);
  if (self.joined || self.resources) {
    fail(Kind::invalid, "the checkpointer of ", self.root.native(),
         " has already joined ranks, or has saved without them");
  }
  if (peers->size() == 1) return;
  if (!self.closed) self.background = {peers->another(), self.options.timeout};
  self.foreground = {std::move(peers), self.options.timeout, all_ranks_advice};
  self.joined = true;
}

void Checkpointer::decline(std::int64_t step, const std::string& reason) {
  if (!impl_->joined) return;
  const auto lock = impl_->lock_for_meeting();
  // This rank is about to raise its own failure.
  attempt([&] {
    impl_->foreground.agree(text("save of step ", step),
                            std::make_exception_ptr(Error(Kind::invalid, reason)));
  });
}

Task Checkpointer::save(std::int64_t step, State state, SaveOptions options) {
  refuse_inside_operation("save");
  Impl& self = *impl_;
  auto lock = self.lock_for_writing();
  auto meeting = self.lock_for_meeting();
  const timeline::Span span("save");
  std::shared_ptr<Save> save;
  const auto prepare = [&] {
    if (step < 0) fail(Kind::invalid, "a step cannot be negative, and this one is ", step);
    Layout layout(std::move(state), !self.joined);
    validate_attachments(options.files, layout);
    stall_host(self.in_flight().committed, storage_stall);
    self.report();
    if (self.repository.has_lost_lock()) self.settle();  // the last save may still be using it
    if (self.background.rank() == 0) self.repository.check_save(step, options.commit);
    if (!self.resources) self.resources.emplace(self.staging);
    save = std::make_shared<Save>(
        step, std::move(layout), std::move(options),
        Save::Site{self.repository, self.options, *self.resources, self.background});
  };
  self.foreground.agree(text("save of step ", step), attempt(prepare));

  const auto [committed, tidied] = save->start();
  {
    const std::scoped_lock state_lock(self.mutex);
    self.current.save = save;
    self.current.committed = committed;
    self.current.unreported.insert(self.current.unreported.end(), {committed, tidied});
  }
  check_at_exit(committed);
  check_at_exit(tidied);
  lock = {};
  meeting = {};
  self.deliver_warnings();
  return committed;
}

Task Checkpointer::reserve_staging(std::size_t bytes, Device device) {
  if (device.is_host() || impl_->owner_process.inherited()) return {};
  return impl_->staging.reserve(bytes, device);
}

void Checkpointer::fence(std::span<const Stream> streams) {
  if (const auto save = impl_->in_flight().save.lock()) save->fence(streams);
}

bool Checkpointer::fence_ready(std::chrono::nanoseconds timeout) const {
  const auto save = impl_->in_flight().save.lock();
  return !save || save->fence_ready(timeout);
}

std::optional<std::int64_t> Checkpointer::restore(State& state, const RestoreOptions& options,
                                                  const std::vector<Stream>& streams) {
  const auto planner = [&](Checkpoint& checkpoint) {
    RestorePlan plan = options.alone
                           ? plan_restore(checkpoint, state, options, 0, 1)
                           : plan_restore(checkpoint, state, options, impl_->foreground.rank(),
                                          impl_->foreground.size());
    plan.streams = streams;
    return plan;
  };
  return restore(planner, options);
}

std::optional<std::int64_t> Checkpointer::restore(const Planner& planner,
                                                  const RestoreOptions& options) {
  refuse_inside_operation("restore");
  impl_->in_flight().committed.settle();
  const timeline::Span span("restore");
  Coordinator nobody;
  // A child of a rank has inherited the launcher's variables, but has no other ranks to meet.
  const bool meets = !options.alone && (impl_->joined || !find_rank_ancestors().owner);
  const auto lock = meets ? impl_->lock_for_meeting() : std::unique_lock<std::mutex>();
  // A forked child reads for itself, and may not take its parent's mutexes.
  JobHistory childs(impl_->root, false);
  const bool is_child = impl_->owner_process.inherited();
  const auto step = restore_from(impl_->repository, planner, options, impl_->options,
                                 options.alone ? nobody : impl_->foreground,
                                 is_child ? childs : impl_->repository.history());
  if (meets && !is_child && impl_->foreground.rank() == 0 && options.folder.empty()) {
    impl_->repository.warn_if_locked();
  }
  impl_->deliver_warnings();
  return step;
}

void Checkpointer::continue_from(const std::filesystem::path& folder) {
  impl_->refuse_forked_child();
  impl_->in_flight().committed.settle();
  impl_->repository.continue_from(absolute(folder));
}

bool Checkpointer::ready(std::chrono::nanoseconds timeout) const {
  return !impl_->any_rank("ready", !ready_here(timeout));
}

bool Checkpointer::ready_here(std::chrono::nanoseconds timeout) const {
  return impl_->in_flight().committed.settle_for(timeout);
}

bool Checkpointer::stopping() {
  Impl& self = *impl_;
  if (self.owner_process.inherited()) return false;
  std::unique_lock lock(self.mutex);
  if (self.closed && !self.listener) return self.terminated;
  if (!self.listener) self.listener = std::make_unique<SignalListener>(std::vector{SIGTERM});
  reinstall_signal_handlers();
  const bool received = self.listener->received();
  lock.unlock();
  const bool terminated = self.any_rank("stopping", received);
  lock.lock();
  if (terminated && self.listener) self.listener->mark_reported();
  return self.terminated = terminated;
}

std::vector<std::int64_t> Checkpointer::steps() const {
  std::vector<std::int64_t> steps;
  for (const StepInfo& listed : impl_->repository.list()) {
    if (listed.summary) steps.push_back(listed.step);
  }
  return steps;
}

std::filesystem::path Checkpointer::path(std::int64_t step) const {
  return impl_->repository.path_of(step);
}

void Checkpointer::remove(std::int64_t step) {
  Impl& self = *impl_;
  const auto lock = self.lock_for_writing();
  self.settle();
  if (self.background.rank() == 0) self.repository.remove(step);
}

void Checkpointer::update_aliases(const AliasUpdate& update, const std::filesystem::path& target) {
  Impl& self = *impl_;
  const auto lock = self.lock_for_writing();
  self.settle();
  if (self.background.rank() == 0) self.repository.update_aliases(update, target);
}

void Checkpointer::wait() {
  impl_->settle();
  impl_->report();
  impl_->deliver_warnings();
}

bool Checkpointer::wait_for(std::chrono::nanoseconds timeout) {
  const std::vector<Task> tasks = impl_->in_flight().unreported;
  if (!tasks.empty() && !tasks.back().settle_for(timeout)) return false;  // they end in order
  impl_->report();
  impl_->deliver_warnings();
  return true;
}

void Checkpointer::close() {
  if (impl_->owner_process.inherited()) return;
  impl_->release();
  impl_->report();
  impl_->deliver_warnings();
}

}  // namespace headrace
