// Chooses the saved tensors to offload, and when to free and to fetch each, from a timed pass.
//
// A pass is one forward pass with its backward pass. Its events are the save of each large tensor,
// the end of the forward pass, and the first use of each tensor. A tensor is known from pass to
// pass by its ordinal, which is its place among all the saved tensors, large and small.
#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <vector>

namespace headrace {

inline constexpr std::size_t no_event = SIZE_MAX;

// Records what happened in one pass.
struct ActivationTrace {
  // The last three members are numbers of events.
  struct Saved {
    std::size_t ordinal = 0;
    std::size_t bytes = 0;
    std::size_t saved = 0;
    std::size_t written = no_event;  // By this event, the operation that saved it has been queued.
    std::size_t used = no_event;

    bool operator==(const Saved&) const = default;
  };

  std::vector<Saved> tensors;
  std::size_t events = 0;
  std::size_t forward_end = no_event;
  // These are the ordinals of tensors that something else keeps alive, so offloading frees nothing.
  std::set<std::size_t> kept_alive;
};

struct ActivationPlan {
  struct Move {
    // The memory is freed at the first save with this ordinal or a later one.
    std::size_t release_at = 0;
    // The tensor is fetched at the first use that has this rank or a later one.
    std::size_t fetch_at = 0;
  };

  std::map<std::size_t, Move> moves;             // The key is an ordinal.
  std::map<std::size_t, std::size_t> use_ranks;  // This orders the uses, and has the same key.
  std::set<std::size_t> kept_alive;
  // If this is false, the moves have no times, and a window of bytes paces them.
  bool is_timed = true;
};

// Plans the moves that a link of `rate` bytes per second in each direction can make without a
// stall, and that take a tensor off the device for the whole turn from forward to backward, where
// memory peaks. `times` has the seconds at which the device reached each event.
ActivationPlan plan_within_link(const ActivationTrace& trace, const std::vector<double>& times,
                                double rate);

// Plans to move the earliest tensors, up to `fraction` of the bytes that can be freed.
ActivationPlan plan_fraction(const ActivationTrace& trace, double fraction);

// Learns from the passes of one place in a program. It is not thread-safe.
class ActivationPlanner {
 public:
  explicit ActivationPlanner(std::optional<double> fraction) noexcept : fraction_(fraction) {}

  // Counts a pass, and returns whether it should be timed and given to `learn`.
  bool wants_next_pass() noexcept;
  // `intervals` has the seconds from each event to the next, without the `stalled` seconds that the
  // device spent waiting for copies. `was_planned` says whether the pass followed this planner.
  void learn(const ActivationTrace& trace, std::vector<double> intervals, double stalled,
             bool was_planned, double rate);
  // Makes the following passes be timed again if this one differs from the one that was learned.
  void compare(const ActivationTrace& trace);

  [[nodiscard]] const std::optional<ActivationPlan>& plan() const noexcept { return plan_; }

 private:
  std::optional<double> fraction_;
  std::optional<ActivationPlan> plan_;
  ActivationTrace trace_;
  std::vector<double> intervals_;
  double usable_share_ = 0.9;  // This is the share of the link's rate that a plan counts on.
  int steady_passes_ = 0;
  std::uint64_t passes_ = 0;
  std::uint64_t share_held_since_ = 0;  // This is the pass of the last stall, or the last rise.
};

}  // namespace headrace
