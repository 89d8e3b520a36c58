#include "offload/activation_schedule.h"

#include <algorithm>

#include "base/errors.h"

namespace headrace {

ActivationSchedule::ActivationSchedule(std::optional<ActivationPlan> plan, std::size_t window)
    : plan_(std::move(plan)), window_(window) {
  if (plan_) trace_.kept_alive = plan_->kept_alive;
}

ActivationSchedule::Actions ActivationSchedule::save(std::size_t ordinal, std::size_t bytes,
                                                     std::int64_t operation) {
  if (trace_.forward_end != no_event) fail(Kind::invalid, "the forward pass has ended");
  Actions actions;
  if (std::exchange(operation_, operation) != operation) offload_written(actions);
  release_due(ordinal, actions);
  saved_bytes_ += bytes;
  trace_.tensors.push_back({.ordinal = ordinal, .bytes = bytes, .saved = trace_.events++});
  return actions;
}

ActivationSchedule::Actions ActivationSchedule::end_forward() {
  Actions actions;
  if (trace_.forward_end != no_event) return actions;
  // The last operation's tensors stay, since the backward pass begins with them.
  release_due(SIZE_MAX, actions);
  trace_.forward_end = trace_.events++;
  return actions;
}

ActivationSchedule::Actions ActivationSchedule::use(std::size_t tensor) {
  ActivationTrace::Saved& saved = trace_.tensors.at(tensor);
  if (trace_.forward_end == no_event || saved.used != no_event) {
    fail(Kind::invalid, "a first use must come once, after the forward pass");
  }
  saved.used = trace_.events++;
  Actions actions;
  fetch(tensor, actions);
  if (ahead_.erase(tensor) > 0) ahead_bytes_ -= saved.bytes;

  std::size_t rank = 0;
  if (is_timed() && plan_->use_ranks.contains(saved.ordinal)) {
    rank = plan_->use_ranks.at(saved.ordinal);
  }
  std::vector<std::size_t> due;
  std::size_t bytes = ahead_bytes_;
  for (const auto& [point, next] : on_host_) {
    if (is_timed() ? point > rank || point == no_event : bytes >= window_) break;
    due.push_back(next);
    bytes += trace_.tensors[next].bytes;
  }
  // The link takes the copies in turn, so the tensor that is needed first goes first.
  if (is_timed()) {
    std::ranges::sort(due, {}, [&](std::size_t each) {
      return plan_->use_ranks.at(trace_.tensors[each].ordinal);
    });
  }
  for (const std::size_t next : due) fetch(next, actions);
  return actions;
}

void ActivationSchedule::note_kept_alive(std::size_t tensor) {
  trace_.kept_alive.insert(trace_.tensors.at(tensor).ordinal);
}

// Without times, tensors are expected in the reverse order of their saves.
std::size_t ActivationSchedule::fetch_point(std::size_t tensor) const {
  if (!is_timed()) return SIZE_MAX - tensor;
  const auto move = plan_->moves.find(trace_.tensors[tensor].ordinal);
  return move != plan_->moves.end() ? move->second.fetch_at : no_event;
}

void ActivationSchedule::offload_written(Actions& actions) {
  for (; written_ < trace_.tensors.size(); ++written_) {
    ActivationTrace::Saved& saved = trace_.tensors[written_];
    saved.written = trace_.events;
    if (plan_ && !plan_->moves.contains(saved.ordinal)) continue;
    actions.offload.push_back(written_);
    leaving_.emplace(
        is_timed() ? plan_->moves.at(saved.ordinal).release_at : saved_bytes_ + window_, written_);
  }
}

void ActivationSchedule::release_due(std::size_t ordinal, Actions& actions) {
  const std::size_t now = is_timed() || ordinal == SIZE_MAX ? ordinal : saved_bytes_;
  while (!leaving_.empty() && leaving_.begin()->first <= now) {
    const std::size_t tensor = leaving_.extract(leaving_.begin()).value().second;
    actions.release.push_back(tensor);
    on_host_.emplace(fetch_point(tensor), tensor);
  }
}

void ActivationSchedule::fetch(std::size_t tensor, Actions& actions) {
  if (on_host_.erase({fetch_point(tensor), tensor}) == 0) return;
  actions.fetch.push_back(tensor);
  ahead_.insert(tensor);
  ahead_bytes_ += trace_.tensors[tensor].bytes;
}

}  // namespace headrace
