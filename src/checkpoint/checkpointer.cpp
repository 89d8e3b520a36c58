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
#include "checkpoint/coordinator/serialization.h"
#include "checkpoint/repository/retention.h"
#include "checkpoint/restore/restore_operation.h"
#include "checkpoint/restore/restore_plan.h"
#include "checkpoint/save/save_operation.h"
#include "checkpoint/save/stall.h"
#include "checkpoint/signals/exit_check.h"
#include "checkpoint/signals/signals.h"
#include "checkpoint/tier/local_tier.h"
#include "runtime/operation_scope.h"
#include "runtime/unobserved.h"
#include "storage/url.h"
#include "trace/timeline.h"

namespace headrace {
namespace {

constexpr std::size_t smallest_budget = 64 << 10;

constexpr const char* all_ranks_advice =
    "; every rank has to make this call, unless the checkpointer is made with distributed=False";

// Without this check, every rank would save as if it were the whole job.
void require_joined_ranks() {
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

  // No call follows a close, so its error also describes the failures after the first.
  void report_at_close() {
    const auto first = attempt([this] { report_next(); });
    if (!first) return deliver_warnings();
    std::string others;
    while (const auto next = attempt([this] { report_next(); }))
      others += text("\nAnother failure followed: ", message_of_failure(next));
    if (others.empty()) std::rethrow_exception(first);
    const std::string message = message_of_failure(first) + others;
    try {
      std::rethrow_exception(first);
    } catch (const RankError& error) {
      throw RankError(message, error.ranks());
    } catch (const Error& error) {
      throw Error(error.kind(), message, error.system_code());
    } catch (...) {
      std::throw_with_nested(std::runtime_error(message));
    }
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
  [[nodiscard]] std::unique_lock<std::mutex> lock_for_collective() {
    if (joined) refuse_forked_child();
    if (!joined && options.distributed != false) require_joined_ranks();
    return joined ? std::unique_lock(collective_mutex) : std::unique_lock<std::mutex>();
  }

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
  StepNeighbours neighbours(std::int64_t step, const SaveOptions& given) {
    const auto decide = [&](const std::vector<std::string>& ranks) {
      const History parent = repository.history().parent();
      StepNeighbours found{parent.empty() ? -1 : parent.back().step};
      if (!tier) found.expiring = repository.expiring_with(step, given.metrics, given.commit);
      // A tier keeps two steps. If the directory keeps one, it would never have the copy in turn.
      found.ignores_others = tier && options.keep && options.keep->last == 1;
      return std::vector(ranks.size(), wire::encode(found));
    };
    return wire::decode<StepNeighbours>(
        foreground.gather_scatter(save_call(step), [] { return std::string(); }, decide));
  }

  void release(bool retries_copy = false) {
    const std::scoped_lock lock(write_mutex);
    closed = true;
    settle();
    if (reuse) reuse->close();
    if (tier) tier->release(retries_copy);
    resources.reset();
    repository.unlock();
    staging.close();
    background = {};
    std::unique_lock state_lock(mutex);
    terminated = terminated || (listener && !joined && listener->received());
    const auto last =
        // The destructor of the listener may wait for saves, so it must not run under `mutex`.
        std::move(listener);
    state_lock.unlock();
    restore_signal_handlers();
  }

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

Checkpointer::Checkpointer(const std::filesystem::path& directory, CheckpointerOptions options) {
  if (directory.empty() || directory.native().find('\0') != std::string::npos) {
    fail(Kind::invalid, "the directory's name is empty, or holds a null character");
  }
  if (options.keep) validate(*options.keep);
  if (options.memory_budget && *options.memory_budget < smallest_budget) {
    fail(Kind::invalid, "the memory budget is in bytes, and must be at least ", smallest_budget,
         ", but it is ", *options.memory_budget);
  }
  if (options.timeout.count() <= 0)
    fail(Kind::invalid, "the timeout must be positive, but it is ",
         std::chrono::duration<double>(options.timeout).count(), " s");
  // The process may change its working directory later.
  const Path root = absolute_location(directory);
  if (!options.local.empty()) options.local = checked_local_folder(root, options);
  impl_ =
      std::make_unique<Impl>(root.has_filename() ? root : root.parent_path(), std::move(options));
}

Checkpointer::~Checkpointer() {
  if (impl_->owner_process.inherited()) {
    // The threads and the lock belong to the parent, so a forked child leaks the object.
    std::ignore = impl_.release();
  } else {
    impl_->release();
    // The caller's warning function may be gone by now.
    impl_->repository.warnings().deliver({});
  }
}

void Checkpointer::join(std::unique_ptr<Peers> peers) {
  Impl& self = *impl_;
  const std::scoped_lock lock(self.write_mutex, self.collective_mutex);
  if (self.joined || self.resources) {
    fail(Kind::invalid, "the checkpointer of ", self.root.native(),
         " has already joined ranks, or has saved without them; call join once, before the first "
         "save");
  }
  if (peers->size() == 1) return;
  if (!self.closed) self.background = {peers->another(), self.options.timeout};
  self.foreground = {std::move(peers), self.options.timeout, all_ranks_advice};
  self.joined = true;
}

void Checkpointer::decline(std::int64_t step, const std::string& reason) {
  if (!impl_->joined) return;
  const auto lock = impl_->lock_for_collective();
  // This rank is about to raise its own failure.
  attempt([&] {
    impl_->foreground.check_all(impl_->save_call(step),
                                std::make_exception_ptr(Error(Kind::invalid, reason)));
  });
}

Task Checkpointer::save(std::int64_t step, State state, SaveOptions options) {
  refuse_inside_operation("save");
  Impl& self = *impl_;
  auto lock = self.lock_for_writing();
  auto collective_lock = self.lock_for_collective();
  const timeline::Span span("save");
  std::shared_ptr<SaveOperation> save;
  if (self.tier) {
    const auto wait_for_turn = [&] {
      refuse_trainer_options(options.commit);
      stall_host(self.in_flight().committed, storage_stall);
      self.report();
      self.tier->raise_failed_step();
      while (!await_backlog(std::chrono::hours(1))) {
      }
    };
    self.tier->admit(step, attempt(wait_for_turn), self.foreground, self.save_call(step));
  }
  const auto prepare = [&] {
    if (step < 0) fail(Kind::invalid, "a step cannot be negative, and this one is ", step);
    SavePlan plan(std::move(state), !self.joined);
    validate_attachments(options.files, plan, !self.joined, self.options.incremental);
    stall_host(self.in_flight().committed, storage_stall);
    self.report();
    // The last save may still be using the lost lock.
    if (!self.tier && self.repository.has_lost_lock()) self.settle();
    if (self.background.rank() == 0)
      self.tier ? self.tier->check_save(step) : self.repository.check_save(step, options.commit);
    const Path& target = self.tier ? self.options.local : self.root;
    if (!self.resources)
      self.resources.emplace(self.staging, storage_for(target).write_parallelism(target));
    save = std::make_shared<SaveOperation>(
        step, std::move(plan), std::move(options),
        SaveOperation::SaveContext{self.repository, self.options, *self.resources, self.background,
                                   self.own_tier(), self.reuse ? &*self.reuse : nullptr});
  };
  try {
    self.foreground.check_all(self.save_call(step), attempt(prepare));
    if (self.reuse)
      self.reuse->begin_save(step, commit_path(step), self.neighbours(step, save->options()));
  } catch (...) {
    if (self.tier) self.tier->save_refused();
    throw;
  }

  // A SIGTERM that comes while the save takes its snapshot has to wait for the copy too.
  auto delay = self.tier ? std::make_shared<TerminationDelay>() : nullptr;
  const auto [committed, cleaned_up] = save->start();
  if (self.tier) self.tier->save_started(committed, std::move(delay));
  {
    const std::scoped_lock state_lock(self.mutex);
    self.current.save = save;
    self.current.step = step;
    self.current.committed = committed;
    self.current.unreported.insert(self.current.unreported.end(), {committed, cleaned_up});
  }
  check_at_exit(committed);
  check_at_exit(cleaned_up);
  lock = {};
  collective_lock = {};
  save->stats().blocked_seconds += SaveStats::since(save->stats().start);
  self.deliver_warnings();
  return committed;
}

Task Checkpointer::reserve_staging(std::size_t bytes, Device device) {
  if (device.is_host() || impl_->owner_process.inherited()) return {};
  return impl_->staging.reserve(bytes, device);
}

void Checkpointer::fence(std::span<const Stream> streams) {
  const auto save = impl_->in_flight().save.lock();
  if (!save) return;
  const auto start = SaveStats::Clock::now();
  save->fence(streams);
  save->stats().blocked_seconds += SaveStats::since(start);
}

bool Checkpointer::fence_ready(std::chrono::nanoseconds timeout) const {
  const auto save = impl_->in_flight().save.lock();
  if (!save) return true;
  const auto start = SaveStats::Clock::now();
  const bool is_ready = save->fence_ready(timeout);
  save->stats().blocked_seconds += SaveStats::since(start);
  return is_ready;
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
  Coordinator single_rank;
  // A child process of a rank inherits the launcher's variables, but it is not one of the ranks.
  const bool is_collective = !options.alone && (impl_->joined || !find_rank_ancestors().owner);
  const auto lock = is_collective ? impl_->lock_for_collective() : std::unique_lock<std::mutex>();
  // A forked child reads for itself, and may not take its parent's mutexes.
  JobHistory child_history(impl_->root, false);
  const bool is_child = impl_->owner_process.inherited();
  std::optional<TierReader> on_nodes;
  if (impl_->tier && options.folder.empty())
    on_nodes.emplace(impl_->repository, impl_->options, options);
  // One rank cannot read the other nodes' disks, so it waits until the directory has their files.
  if (on_nodes && !is_child && options.alone && impl_->joined)
    stall_host(impl_->tier->copy(), copy_stall);
  const auto step = restore_from(impl_->repository, planner, options, impl_->options,
                                 options.alone ? single_rank : impl_->foreground,
                                 is_child ? child_history : impl_->repository.history(),
                                 on_nodes ? &*on_nodes : nullptr);
  if (on_nodes && is_collective && !is_child) {
    // A thread that holds the lock is about to save, remove or close.
    const std::unique_lock writing(impl_->write_mutex, std::try_to_lock);
    impl_->tier->restored(*on_nodes, writing && !impl_->closed, impl_->foreground);
  }
  if (is_collective && !is_child && impl_->foreground.rank() == 0 && options.folder.empty()) {
    impl_->repository.warn_if_locked();
  }
  if (step) impl_->adopt_files(step);
  impl_->deliver_warnings();
  return step;
}

void Checkpointer::continue_from(const std::filesystem::path& folder) {
  impl_->refuse_forked_child();
  impl_->in_flight().committed.settle();
  impl_->repository.continue_from(absolute_location(folder));
  impl_->adopt_files(impl_->repository.names().step_named(folder.filename().native()));
}

bool Checkpointer::ready(std::chrono::nanoseconds timeout) const {
  LocalTier* const tier = impl_->own_tier();
  const bool is_ready = ready_here(timeout) && (tier == nullptr || tier->has_room(timeout, false));
  return !impl_->any_rank("ready", !is_ready);
}

bool Checkpointer::await_backlog(std::chrono::nanoseconds timeout) {
  LocalTier* const tier = impl_->own_tier();
  if (tier == nullptr || tier->has_room({}, true)) return true;
  impl_->deliver_warnings();
  return tier->has_room(timeout, false);
}

bool Checkpointer::await_copy(std::chrono::nanoseconds timeout) const {
  return impl_->own_tier() == nullptr || impl_->tier->copy().settle_for(timeout);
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
  for (const StepInfo& listed : impl_->list()) {
    if (listed.summary) steps.push_back(listed.step);
  }
  return steps;
}

std::map<std::int64_t, Metrics> Checkpointer::metrics() const {
  std::map<std::int64_t, Metrics> by_step;
  for (const StepInfo& listed : impl_->list()) {
    if (listed.summary) by_step[listed.step] = listed.summary->metrics;
  }
  return by_step;
}

void Checkpointer::pin(std::int64_t step) {
  impl_->await_save_of(step);
  if (impl_->own_tier() == nullptr) return impl_->repository.pin(step);
  // A save removes the local steps that it finds without a pin.
  const std::scoped_lock lock(impl_->write_mutex);
  stall_host(impl_->in_flight().committed, storage_stall);
  impl_->tier->pin(step);
}

void Checkpointer::unpin(std::int64_t step) {
  impl_->await_save_of(step);
  impl_->own_tier() != nullptr ? impl_->tier->unpin(step) : impl_->repository.unpin(step);
}

std::filesystem::path Checkpointer::path(std::int64_t step) const {
  return impl_->repository.path_of(step);
}

std::filesystem::path Checkpointer::commit_path(std::int64_t step) const {
  return impl_->own_tier() != nullptr ? impl_->tier->path_of(step) : path(step);
}

void Checkpointer::remove(std::int64_t step) {
  Impl& self = *impl_;
  const auto lock = self.lock_for_writing();
  self.settle();
  if (self.tier) return self.tier->remove(step, self.background.rank());
  if (self.background.rank() == 0) self.repository.remove(step);
}

void Checkpointer::update_aliases(const AliasUpdate& update, const std::filesystem::path& target) {
  Impl& self = *impl_;
  const auto lock = self.lock_for_writing();
  if (self.tier) refuse_trainer_options({.aliases = update});
  self.settle();
  if (self.background.rank() == 0) self.repository.update_aliases(update, target);
}

void Checkpointer::wait() {
  impl_->settle();
  while (impl_->own_tier() != nullptr && !impl_->tier->finish_copy(std::chrono::hours(1))) {
  }
  impl_->report_all();
}

bool Checkpointer::wait_for(std::chrono::nanoseconds timeout) {
  const std::vector<Task> tasks = impl_->in_flight().unreported;
  // The tasks end in order.
  if (!tasks.empty() && !tasks.back().settle_for(timeout)) return false;
  if (impl_->own_tier() != nullptr && !impl_->tier->finish_copy(timeout)) return false;
  impl_->report_all();
  return true;
}

void Checkpointer::close() {
  if (impl_->owner_process.inherited()) return;
  impl_->release(true);
  impl_->report_at_close();
}

}  // namespace headrace
