#include "checkpoint/tier/copy_queue.h"

#include <cerrno>
#include <utility>

#include "base/errors.h"
#include "checkpoint/signals/exit_check.h"
#include "headrace/op.h"

namespace headrace {

void CopyQueue::open(Coordinator coordinator) {
  const std::scoped_lock lock(mutex_);
  copier_.emplace(state_, std::move(coordinator),
                  [this](const std::exception_ptr& damage) { damage_->add(damage); });
  stream_.emplace(Device(), 1, "checkpoint tier");
}

void CopyQueue::close() noexcept {
  std::unique_lock lock(mutex_);
  const std::optional<Stream> stream = std::exchange(stream_, std::nullopt);
  const Task released = released_;
  lock.unlock();
  released.settle();
  copier_.reset();
}

void CopyQueue::push(std::uint64_t save, const Task& after,
                     std::shared_ptr<TerminationDelay> delay) {
  const std::scoped_lock lock(mutex_);
  if (!stream_) return;
  save_ = save;
  turn_into_warning(last_);
  last_ = submit(*stream_, {.run = [this, save, after, previous = last_] {
    turn_into_warning(previous);
    after.settle();
    run(save);
  }});
  delay->report_failure_of(last_);
  check_at_exit(last_);
  // The delay outlasts the round, so that it can print the failure before it delivers a signal.
  released_ = submit(*stream_, {.run = [] {}, .holds = std::move(delay)});
}

void CopyQueue::push_again() {
  std::unique_lock lock(mutex_);
  const std::uint64_t save = save_;
  lock.unlock();
  push(save);
}

void CopyQueue::run(std::uint64_t save) {
  failed_ = true;
  const int failures = failures_;
  try {
    copier_->catch_up(save);
  } catch (const Error& error) {
    const bool is_final = error.kind() == Kind::invalid || error.system_code() == EBUSY;
    failures_ = is_final ? most_failures : failures + 1;
    const std::string message =
        text("cannot copy the local checkpoints to ", state_.directory.root().native(), ": ",
             error.what(), ". They stay in ", state_.node.root().native(),
             ", and the next save, or the next job on these nodes, tries again");
    if (const auto* of_ranks = dynamic_cast<const RankError*>(&error))
      throw RankError(message, of_ranks->ranks());
    throw Error(error.kind(), message, error.system_code());
  }
  failures_ = 0;
  failed_ = false;
}

void CopyQueue::turn_into_warning(const Task& round) const try {
  if (round.unreported_failure()) round.wait();
} catch (const std::exception& error) {
  state_.directory.warnings().add(error.what());
}

Task CopyQueue::last() const {
  const std::scoped_lock lock(mutex_);
  return last_;
}

bool CopyQueue::has_failed() const {
  const std::scoped_lock lock(mutex_);
  return last_.done() && failed_;
}

void CopyQueue::raise_failure() {
  const std::scoped_lock lock(mutex_);
  if (!last_.done() || !failed_ || (!stream_ && !last_.unreported_failure())) return;
  // A program that goes on after the error may again save on the nodes alone for a while.
  failures_ = 0;
  last_.wait();
}

}  // namespace headrace
