// Checkpointer's calls on committed steps: they restore, list, pin and remove them.

#include "base/rank_owner.h"
#include "checkpoint/checkpointer_impl.h"
#include "checkpoint/restore/restore_operation.h"
#include "checkpoint/restore/restore_plan.h"
#include "runtime/operation_scope.h"
#include "storage/url.h"
#include "trace/timeline.h"

namespace headrace {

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

}  // namespace headrace
