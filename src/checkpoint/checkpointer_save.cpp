// Checkpointer's calls that start a save, or ask whether one could start.

#include "checkpoint/checkpointer_impl.h"
#include "checkpoint/coordinator/serialization.h"
#include "checkpoint/signals/exit_check.h"
#include "runtime/operation_scope.h"
#include "trace/timeline.h"

namespace headrace {

StepNeighbours Checkpointer::Impl::neighbours(std::int64_t step, const SaveOptions& given) {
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

}  // namespace headrace
