#include "graph/run_state.h"

#include <algorithm>
#include <utility>

#include "base/errors.h"
#include "runtime/task_state.h"

namespace headrace::graph {
namespace {

// Adds an operation's name to the message of a library error. Other errors are the user's own, and
// are returned unchanged.
std::exception_ptr named(const std::exception_ptr& failure, const std::string& name) {
  const auto words = [&](const Error& error) { return text("in '", name, "': ", error.what()); };
  try {
    std::rethrow_exception(failure);
  } catch (const RankError& error) {
    return std::make_exception_ptr(RankError(words(error), error.ranks()));
  } catch (const Error& error) {
    return std::make_exception_ptr(Error(error.kind(), words(error), error.system_code()));
  } catch (...) {
    return failure;
  }
}

}  // namespace

RunState::RunState(const Schedule& schedule)
    : schedule_(schedule), order_(schedule.assignment), has_failed_(schedule.operations.size()) {}

void RunState::begin() {
  uses_.clear();
  if (!RaceCheck::is_on()) return;
  readers_ = writers_ = {};
  for (OpIndex step = 0; step < schedule_.footprints.size(); ++step) {
    const auto& [reads, writes] = schedule_.footprints[step];
    add({step, {schedule_.describe(step), RangeSet(reads), RangeSet(writes)}});
  }
}

std::exception_ptr RunState::end() {
  if (RaceCheck::is_on()) readers_ = writers_ = {};
  if (!has_failure_) return nullptr;
  has_failure_ = false;
  has_failed_.assign(has_failed_.size(), false);
  return named(std::exchange(failure_, nullptr), schedule_.name_of(first_failed_));
}

void RunState::fail(OpIndex step, std::exception_ptr failure) {
  const std::scoped_lock lock(mutex_);
  has_failed_[step] = true;
  has_failure_ = true;
  if (failure_ && first_failed_ <= step) return;
  first_failed_ = step;
  std::swap(failure_, failure);
}

bool RunState::has_failed(OpIndex step) {
  const std::scoped_lock lock(mutex_);
  return has_failed_[step];
}

bool RunState::inherit_failure(OpIndex step) {
  const std::scoped_lock lock(mutex_);
  return has_failed_[step] =
             std::ranges::any_of(schedule_.needs[step],
                                 [this](OpIndex earlier) -> bool { return has_failed_[earlier]; });
}

void RunState::touch(OpIndex step, const Op& op, const OperationScope& scope) {
  if (!RaceCheck::is_on()) return;
  const MemoryAccess touch{
      text(op.name != nullptr ? op.name : "an op", " in ", schedule_.describe(step)),
      RangeSet(op.reads), RangeSet(op.writes)};
  add({step, touch, op.holds});
  if (const auto runs = scope.runs(); !runs.empty()) {
    const auto race = per_process<RaceCheck>().add_access_to_running(runs.back()->name, touch);
    if (race) std::rethrow_exception(race);
  }
}

void RunState::add(StepAccess access) {
  const auto added = std::make_shared<StepAccess>(std::move(access));
  const auto check = [&](const std::shared_ptr<StepAccess>& other) {
    if (!are_ordered(other->step, added->step) && other->touch.conflicts_with(added->touch)) {
      std::rethrow_exception(report_race(other->touch, added->touch));
    }
    return false;
  };
  const Range reads = added->touch.reads.bounds();
  const Range writes = added->touch.writes.bounds();
  const std::scoped_lock lock(mutex_);
  writers_.visit(reads, check);
  writers_.visit(writes, check);
  readers_.visit(writes, check);
  readers_.add(reads, added);
  writers_.add(writes, added);
}

void RunState::use(OpIndex step, Resource resource, std::string_view what,
                   std::string_view remedy) {
  const std::scoped_lock lock(mutex_);
  const auto last = std::ranges::find(uses_, resource, &Use::resource);
  if (last == uses_.end()) return uses_.push_back({resource, step});
  const OpIndex other = std::exchange(last->step, step);
  if (are_ordered(step, other)) return;
  headrace::fail(Kind::invalid, schedule_.describe(std::min(step, other)), " and ",
                 schedule_.describe(std::max(step, other)), " both use ", what,
                 ", and nothing orders them; ", remedy);
}

bool RunState::are_ordered(OpIndex one, OpIndex other) const {
  return order_.holds(std::min(one, other), std::max(one, other));
}

}  // namespace headrace::graph
