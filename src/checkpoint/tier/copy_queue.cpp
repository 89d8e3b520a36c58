#include "checkpoint/tier/copy_queue.h"

#include <algorithm>
#include <cerrno>
#include <utility>

#include "base/errors.h"
#include "base/process.h"
#include "headrace/op.h"

namespace headrace {

void CopyQueue::open(Coordinator coordinator) {
  if (coordinator.size() > 1) exit_hook_.emplace([this] { finish(); });
  const std::scoped_lock lock(mutex_);
  coordinator_ = std::move(coordinator);
  copier_.emplace(state_, coordinator_, *failed_steps_);
  stream_.emplace(Device(), 1, "checkpoint tier");
}

void CopyQueue::finish() noexcept {
  std::unique_lock lock(mutex_);
  leaves_since_ = std::chrono::steady_clock::now();
  changed_.wait(lock, [this] { return unfinished_rounds_ == 0 && !stands_by_; });
}

void CopyQueue::close() noexcept {
  finish();
  exit_hook_.reset();
  std::unique_lock lock(mutex_);
  const std::optional<Stream> stream = std::exchange(stream_, std::nullopt);
  const Task released = released_;
  lock.unlock();
  released.settle();
  if (standby_.joinable()) standby_.join();
  copier_.reset();
  coordinator_ = {};
}

void CopyQueue::push(std::uint64_t save, const Task& after,
                     std::shared_ptr<TerminationDelay> delay) {
  const std::scoped_lock lock(mutex_);
  save_ = save;
  has_lost_rank_ = false;
  leaves_since_.reset();
  add_round(after, std::move(delay), Ranks::all);
}

void CopyQueue::add_round(const Task& after, std::shared_ptr<TerminationDelay> delay, Ranks ranks) {
  if (!stream_) return;
  turn_into_warning(last_);
  last_ = submit(*stream_, {.run = [this, save = save_, ranks, after, previous = last_] {
    turn_into_warning(previous);
    after.settle();
    run(save, ranks);
  }});
  ++unfinished_rounds_;
  request_.reset();
  changed_.notify_all();
  delay->report_failure_of(last_);
  check_at_exit(last_);
  // The delay outlasts the round, so that it can print the failure before it delivers a signal.
  released_ = submit(*stream_, {.run = [] {}, .holds = std::move(delay)});
}

void CopyQueue::request(std::optional<std::int64_t> pinned) {
  const std::scoped_lock lock(mutex_);
  if (!stream_ || !(pinned || failure_ || stands_by_)) return;
  if (!request_) request_ = Request{};
  if (pinned) request_->pinned = pinned;
  serve_request();
}

void CopyQueue::serve_request() {
  changed_.notify_all();
  if (!request_) return;
  if (coordinator_.size() == 1) return add_round({}, request_->delay, Ranks::all);
  if (unfinished_rounds_ > 0 || stands_by_) return;
  const Request request = std::move(*request_);
  request_.reset();
  if (!has_lost_rank_) return;  // Every step has been copied, or a save's round is coming.
  // Rank 0 needs no other rank for the files of its own node.
  if (!state_.leaders.empty() && std::ranges::max(state_.leaders) == 0)
    return add_round({}, request.delay, Ranks::only_this);
  // The failure is final now, so `close` reports it even if an earlier call has.
  if (failure_ && !last_.unreported_failure()) return failed_steps_->add(failure_);
  if (!request.pinned) return;
  failed_steps_->add(std::make_exception_ptr(RankError(
      text("step ", *request.pinned, " was not copied to ", state_.directory.root().native(),
           ", because it was pinned after another rank had closed its checkpointer or ended. ",
           "It stays in ", state_.node.root().native(),
           ", and the next job on these nodes copies it; pin a step before any rank closes"),
      {})));
}

bool CopyQueue::await_request(std::chrono::nanoseconds timeout) {
  std::unique_lock lock(mutex_);
  // A longer time could overflow the clock.
  return changed_.wait_for(lock, std::min<std::chrono::nanoseconds>(timeout, std::chrono::years(1)),
                           [this] { return !request_; });
}

void CopyQueue::run(std::uint64_t save, Ranks ranks) {
  if (standby_.joinable()) standby_.join();
  bool leaves_steps = true;
  const auto failure = attempt([&] {
    const std::scoped_lock exclusive(state_.round_mutex);
    Coordinator alone;
    leaves_steps = ranks == Ranks::all ? copier_->catch_up(save)
                                       : StepCopier(state_, alone, *failed_steps_).catch_up(save);
  });
  const std::scoped_lock lock(mutex_);
  --unfinished_rounds_;
  failure_ = count_failure(failure, save);
  if (leaves_steps && ranks == Ranks::all && coordinator_.size() > 1) {
    has_lost_rank_ = attempt([&] {
                       standby_ = start_thread("tier standby", [this] { stand_by(); });
                     }) != nullptr;
    stands_by_ = !has_lost_rank_;
  }
  serve_request();
  if (failure_) std::rethrow_exception(failure_);
}

void CopyQueue::stand_by() {
  const StandbyEnd end = poll_ranks(coordinator_, [this] {
    std::unique_lock lock(mutex_);
    changed_.wait_for(lock, standby_interval,
                      [this] { return unfinished_rounds_ > 0 || request_; });
    return StandbyStatus{unfinished_rounds_ > 0, request_.has_value(), leaves_since_};
  });
  const std::scoped_lock lock(mutex_);
  stands_by_ = false;
  has_lost_rank_ = end == StandbyEnd::rank_lost;
  const auto failure = attempt([&] {
    if (end == StandbyEnd::round_wanted)
      add_round({}, request_ ? request_->delay : std::make_shared<TerminationDelay>(), Ranks::all);
    serve_request();
  });
  if (failure) failed_steps_->add(failure);
  changed_.notify_all();
}

// Returns the failure with its remedy.
std::exception_ptr CopyQueue::count_failure(const std::exception_ptr& failure,
                                            std::uint64_t save) try {
  if (failure) std::rethrow_exception(failure);
  failures_ = 0;
  return nullptr;
} catch (const Error& error) {
  if (std::exchange(failed_save_, save) != save) ++failures_;
  if (error.kind() == Kind::invalid || error.system_code() == EBUSY) failures_ = most_failures;
  const std::string message =
      text("cannot copy the local checkpoints to ", state_.directory.root().native(), ": ",
           error.what(), ". They stay in ", state_.node.root().native(),
           ", and the next save, or the next job on these nodes, tries again");
  if (const auto* of_ranks = dynamic_cast<const RankError*>(&error))
    return std::make_exception_ptr(RankError(message, of_ranks->ranks()));
  return std::make_exception_ptr(Error(error.kind(), message, error.system_code()));
} catch (...) {
  return failure;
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

bool CopyQueue::is_hopeless() const {
  const std::scoped_lock lock(mutex_);
  return failures_ >= most_failures;
}

void CopyQueue::raise_failure() {
  const std::scoped_lock lock(mutex_);
  if (!failure_ || (!stream_ && !last_.unreported_failure())) return;
  // A program that goes on after the error may again save on the nodes alone for a while.
  failures_ = 0;
  // Another rank may have requested a round since, which has not made the failure good yet.
  if (unfinished_rounds_ == 0) last_.wait();
  std::rethrow_exception(failure_);
}

}  // namespace headrace
