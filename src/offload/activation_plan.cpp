#include "offload/activation_plan.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <numeric>
#include <utility>

namespace headrace {
namespace {

using SavedTensor = ActivationTrace::Saved;
using SavedTensors = std::vector<const SavedTensor*>;

// The turn is this share of the forward pass's end, and of the backward pass's beginning.
constexpr double turn_share = 0.04;
constexpr double seconds_to_start_a_copy = 20e-6;
// A plan has settled after this many equal passes with no stall. One pass in `retime_period` is
// still timed.
constexpr int passes_to_settle = 4;
constexpr std::uint64_t retime_period = 64;
constexpr double tolerated_stall = 0.01;
// A plan counts on more of the link after this many passes with no stall, equal or not.
constexpr std::uint64_t passes_to_recover = 16;

SavedTensors freeable(const ActivationTrace& trace) {
  SavedTensors found;
  for (const SavedTensor& each : trace.tensors) {
    if (!trace.kept_alive.contains(each.ordinal)) found.push_back(&each);
  }
  return found;
}

// Simulates the two directions of the link, each of which makes one copy at a time.
class LinkModel {
 public:
  // Each tensor that fits is paired with an event.
  using Fitted = std::vector<std::pair<const SavedTensor*, std::size_t>>;

  LinkModel(const std::vector<double>& times, double rate) : times_(times), rate_(rate) {}

  // Offloads the tensors in order, and skips those that would not have left by the event `last`.
  // Returns the first event after each copy.
  [[nodiscard]] Fitted offload(SavedTensors tensors, std::size_t last) const {
    std::ranges::sort(tensors, {}, &SavedTensor::saved);
    Fitted fitted;
    double busy_until = 0;
    for (const SavedTensor* each : tensors) {
      if (each->written > last) continue;
      const double end = std::max(busy_until, times_[each->written]) + seconds_for(*each);
      if (end > times_[last]) continue;
      busy_until = end;
      fitted.emplace_back(each, std::ranges::lower_bound(times_, end) - times_.begin());
    }
    return fitted;
  }

  // Fetches each tensor as late as its use allows, and skips those that would have to start before
  // the event `first`. Returns the last event before each copy.
  [[nodiscard]] Fitted fetch(SavedTensors tensors, std::size_t first) const {
    std::ranges::sort(tensors, std::greater(), &SavedTensor::used);
    Fitted fitted;
    double busy_from = HUGE_VAL;
    for (const SavedTensor* each : tensors) {
      if (each->used == no_event) {
        fitted.emplace_back(each, no_event);
        continue;
      }
      const double begin = std::min(busy_from, times_[each->used]) - seconds_for(*each);
      if (begin < times_[first]) continue;
      busy_from = begin;
      fitted.emplace_back(each, std::ranges::upper_bound(times_, begin) - times_.begin() - 1);
    }
    return fitted;
  }

 private:
  [[nodiscard]] double seconds_for(const SavedTensor& tensor) const {
    return seconds_to_start_a_copy + static_cast<double>(tensor.bytes) / rate_;
  }

  const std::vector<double>& times_;
  double rate_;
};

SavedTensors tensors_in(const LinkModel::Fitted& fitted) {
  SavedTensors tensors;
  for (const auto& each : fitted) tensors.push_back(each.first);
  return tensors;
}

}  // namespace

ActivationPlan plan_within_link(const ActivationTrace& trace, const std::vector<double>& times,
                                double rate) {
  ActivationPlan plan{.moves = {}, .use_ranks = {}, .kept_alive = trace.kept_alive};
  const std::size_t first_use = trace.forward_end + 1;
  if (trace.forward_end == no_event || first_use >= times.size()) return plan;
  for (const SavedTensor& each : trace.tensors) plan.use_ranks[each.ordinal] = each.used;

  // The turn lies between these two events.
  const double turn_begin = times[trace.forward_end] * (1 - turn_share);
  const double turn_end = std::lerp(times[first_use], times.back(), turn_share);
  std::size_t last = trace.forward_end;
  while (last > 0 && times[last] > turn_begin) --last;
  std::size_t first = first_use;
  while (first + 1 < times.size() && times[first] < turn_end) ++first;

  const LinkModel link(times, rate);
  const auto fetches = link.fetch(tensors_in(link.offload(freeable(trace), last)), first);
  for (const auto& [tensor, event] : fetches) plan.moves[tensor->ordinal].fetch_at = event;
  // The saves are the first events, so an event's number is also its tensor's.
  for (const auto& [tensor, event] : link.offload(tensors_in(fetches), last)) {
    plan.moves[tensor->ordinal].release_at =
        event < trace.tensors.size() ? trace.tensors[event].ordinal : SIZE_MAX;
  }
  return plan;
}

ActivationPlan plan_fraction(const ActivationTrace& trace, double fraction) {
  ActivationPlan plan{
      .moves = {}, .use_ranks = {}, .kept_alive = trace.kept_alive, .is_timed = false};
  const SavedTensors tensors = freeable(trace);
  double left = 0;
  for (const SavedTensor* each : tensors) left += static_cast<double>(each->bytes);
  left *= fraction;
  for (const SavedTensor* each : tensors) {
    if (static_cast<double>(each->bytes) > left) continue;
    left -= static_cast<double>(each->bytes);
    plan.moves[each->ordinal] = {};
  }
  return plan;
}

bool ActivationPlanner::wants_next_pass() noexcept {
  return ++passes_ % retime_period == 0 || steady_passes_ < passes_to_settle;
}

void ActivationPlanner::compare(const ActivationTrace& trace) {
  if (trace.tensors != trace_.tensors || trace.kept_alive != trace_.kept_alive) steady_passes_ = 0;
}

void ActivationPlanner::learn(const ActivationTrace& trace, std::vector<double> intervals,
                              double stalled, bool was_planned, double rate) {
  if (intervals.size() + 1 != trace.events) return;  // Another thread is still in that pass.
  compare(trace);
  const double planned_time = std::reduce(intervals_.begin(), intervals_.end());
  // The host, the allocator and the compiler only ever add time, so the shortest is the device's.
  if (trace.tensors == trace_.tensors) {
    std::ranges::transform(intervals, intervals_, intervals.begin(),
                           [](double now, double before) { return std::min(now, before); });
  }
  trace_ = trace;
  intervals_ = std::move(intervals);
  std::vector<double> times(trace.events);
  std::partial_sum(intervals_.begin(), intervals_.end(), times.begin() + 1);

  ++steady_passes_;
  if (fraction_) {
    plan_ = plan_fraction(trace, *fraction_);
    return;
  }
  // Other devices and other copies share the link, which shows only as stalls. But so does a plan
  // that was made from a slow pass, as the first often is.
  if (was_planned && stalled > tolerated_stall * times.back()) {
    const bool was_as_timed = planned_time > 0 && times.back() > 0.95 * planned_time;
    if (was_as_timed) usable_share_ = std::max(usable_share_ * 0.85, 0.1);
    steady_passes_ = 0;
    share_held_since_ = passes_;
  } else if (was_planned && passes_ - share_held_since_ >= passes_to_recover) {
    usable_share_ = std::min(usable_share_ * 1.05, 0.9);
    share_held_since_ = passes_;
  }
  plan_ = plan_within_link(trace, times, rate * usable_share_);
}

}  // namespace headrace
