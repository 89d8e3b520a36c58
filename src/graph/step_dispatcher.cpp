#include "graph/step_dispatcher.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "base/process.h"

namespace headrace::graph {

StepDispatcher::StepDispatcher(const Schedule& schedule)
    : assignment_(schedule.assignment),
      urgency_(assignment_.steps.size()),
      streams_(assignment_.streams.size()) {
  std::vector<OpIndex> order(assignment_.steps.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, {}, [&](OpIndex step) {
    return std::pair(schedule.operations[step].declaration.priority,
                     order.size() - assignment_.steps[step].rank);
  });
  for (std::size_t i = 0; i < order.size(); ++i) urgency_[order[i]] = i;
}

std::optional<OpIndex> StepDispatcher::take(bool is_leader) {
  for (;;) {
    Scan seen;
    const auto can_proceed = [&] {
      seen = scan();
      return seen.ready > 0 || (is_leader ? seen.is_over : closed_.load());
    };
    if (!can_proceed()) {
      if (seen.is_over && leader_sleeps_) wake();
      if (!spin_until(can_proceed)) {
        std::unique_lock lock(mutex_);
        ++sleepers_;
        if (is_leader) leader_sleeps_ = true;
        changed_.wait(lock, can_proceed);
        if (is_leader) leader_sleeps_ = false;
        --sleepers_;
      }
    }
    if (seen.ready == 0) return std::nullopt;
    if (claim(seen)) return seen.best;
  }
}

std::optional<OpIndex> StepDispatcher::try_take() {
  for (Scan seen = scan(); seen.ready > 0; seen = scan()) {
    if (claim(seen)) return seen.best;
  }
  return std::nullopt;
}

bool StepDispatcher::claim(Scan& seen) {
  auto& ticks = streams_[assignment_.steps[seen.best].stream].ticks;
  if (!ticks.compare_exchange_strong(seen.ticks, seen.ticks + 1)) return false;
  if (seen.ready > 1 && sleepers_ > 0) wake();
  return true;
}

void StepDispatcher::finish(OpIndex step) { ++streams_[assignment_.steps[step].stream].ticks; }

void StepDispatcher::close() {
  closed_ = true;
  wake();
}

StepDispatcher::Scan StepDispatcher::scan() const {
  Scan seen;
  const std::uint64_t runs = runs_;
  for (std::size_t i = 0; i < streams_.size(); ++i) {
    const auto& steps = assignment_.streams[i].steps;
    const std::uint64_t ticks = streams_[i].ticks;
    if (ticks / 2 >= runs * steps.size()) continue;
    seen.is_over = false;
    if (ticks % 2 != 0) continue;
    const OpIndex step = steps[(ticks / 2) - ((runs - 1) * steps.size())];
    const auto is_met = [&](OpIndex awaited) { return has_finished(awaited, runs - 1); };
    if (!std::ranges::all_of(assignment_.steps[step].waits, is_met)) continue;
    if (seen.ready++ == 0 || urgency_[step] < urgency_[seen.best]) {
      seen.best = step;
      seen.ticks = ticks;
    }
  }
  return seen;
}

bool StepDispatcher::has_finished(OpIndex step, std::uint64_t earlier_runs) const {
  const StreamAssignment::Step& planned = assignment_.steps[step];
  const std::size_t length = assignment_.streams[planned.stream].steps.size();
  return streams_[planned.stream].ticks / 2 > (earlier_runs * length) + planned.place;
}

void StepDispatcher::wake() {
  // Taking the mutex ensures that a thread which has just found nothing to do is already waiting.
  std::unique_lock lock(mutex_);
  lock.unlock();
  changed_.notify_all();
}

}  // namespace headrace::graph
