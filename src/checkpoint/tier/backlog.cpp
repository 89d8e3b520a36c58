#include "checkpoint/tier/backlog.h"

#include <algorithm>
#include <ranges>
#include <utility>

namespace headrace {

void Backlog::reset(TierListing listing) {
  const std::scoped_lock lock(mutex_);
  listing_ = std::move(listing);
  std::erase_if(listing_.local, [&](const LocalStep& each) {
    return !each.is_whole() || each.orphaned || each.damaged || damaged_.contains(each.sequence());
  });
}

TierListing Backlog::listing() const {
  const std::scoped_lock lock(mutex_);
  return listing_;
}

void Backlog::set_stored(std::vector<StepInfo> stored) {
  const std::scoped_lock lock(mutex_);
  listing_.stored = std::move(stored);
  for (LocalStep& each : listing_.local) {
    if (!listing_.is_stored(each)) continue;
    each.copied = true;
    copied_save_ = std::max(copied_save_, each.save);
  }
}

void Backlog::found_damaged(std::int64_t sequence) {
  const std::scoped_lock lock(mutex_);
  damaged_.insert(sequence);
  std::erase_if(listing_.local, [&](const LocalStep& each) { return each.sequence() == sequence; });
}

void Backlog::forget(std::int64_t step) {
  const std::scoped_lock lock(mutex_);
  std::erase_if(listing_.local, [&](const LocalStep& each) { return each.step() == step; });
  std::erase_if(listing_.stored, [&](const StepInfo& each) { return each.step == step; });
}

BacklogSize Backlog::size() {
  const std::scoped_lock lock(mutex_);
  return {++version_, listing_.awaiting(retention_).size()};
}

bool Backlog::has_uncopied() const {
  const std::scoped_lock lock(mutex_);
  return !std::ranges::all_of(listing_.local, &LocalStep::copied);
}

bool Backlog::holds_up(std::int64_t step) const {
  const std::scoped_lock lock(mutex_);
  const std::vector<const LocalStep*> awaiting = listing_.awaiting(retention_);
  return awaiting.size() >= limit || std::ranges::count(awaiting, step, &LocalStep::step) > 0 ||
         (copying_ && copying_->step == step);
}

void Backlog::begin_save(std::int64_t step, std::uint64_t save) {
  const std::scoped_lock lock(mutex_);
  saving_ = step;
  save_ = save;
}

void Backlog::set_pins(const std::set<std::int64_t>& pinned) {
  for (LocalStep& each : listing_.local) each.pinned = pinned.contains(each.step());
}

std::set<std::int64_t> Backlog::needed() const {
  std::set<std::int64_t> sequences;
  for (const LocalStep& each : listing_.local | std::views::reverse | std::views::take(newest_held))
    sequences.insert(each.sequence());
  for (const LocalStep* each : listing_.awaiting(retention_)) sequences.insert(each->sequence());
  if (copying_) sequences.insert(copying_->sequence);
  return sequences;
}

NodeUpdate Backlog::add(LocalStep step, const std::set<std::int64_t>& pinned) {
  const std::scoped_lock lock(mutex_);
  std::erase_if(listing_.local, [&](const LocalStep& each) { return each.step() == step.step(); });
  step.save = save_;
  saving_.reset();
  listing_.local.push_back(std::move(step));
  set_pins(pinned);

  const std::set<std::int64_t> kept = needed();
  std::erase_if(listing_.local,
                [&](const LocalStep& each) { return !kept.contains(each.sequence()); });
  NodeUpdate update;
  for (const LocalStep& each : listing_.local) update.kept.push_back(each.summary->id());
  return update;
}

std::optional<LocalStep> Backlog::choose(std::uint64_t save, const std::set<std::int64_t>& pinned) {
  const std::scoped_lock lock(mutex_);
  // A pin that this call has not seen may be newer than the nodes' reports, so none is dropped.
  for (LocalStep& each : listing_.local) each.pinned = each.pinned || pinned.contains(each.step());
  copying_.reset();
  for (const LocalStep* each : listing_.awaiting(retention_)) {
    if (each->step() == saving_ || (each->save > save && copied_save_ >= save)) continue;
    copying_ = each->summary->id();
    return *each;
  }
  return std::nullopt;
}

void Backlog::end_copy() {
  const std::scoped_lock lock(mutex_);
  copying_.reset();
}

NodeUpdate Backlog::drop_copied() {
  const std::scoped_lock lock(mutex_);
  const std::set<std::int64_t> kept = needed();
  NodeUpdate update;
  std::erase_if(listing_.local, [&](const LocalStep& each) {
    if (each.copied) update.copied.push_back(each.sequence());
    const bool leaves = each.copied && !kept.contains(each.sequence());
    if (leaves) update.removed.push_back(each.summary->id());
    return leaves;
  });
  return update;
}

}  // namespace headrace
