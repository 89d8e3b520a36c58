// Decides whether a host run is shared among threads, or made in order by one.
#pragma once

#include <algorithm>
#include <chrono>

namespace headrace::graph {

// Chooses by the mean time of a step in earlier runs. The first run is shared.
class ThreadChoice {
 public:
  using Duration = std::chrono::duration<double, std::nano>;

  // Steps under `short_step` always run in order, and steps of `long_step` or more are always
  // shared. In between, the way that was faster is taken.
  ThreadChoice(Duration short_step, Duration long_step) noexcept
      : short_step_(short_step), long_step_(long_step) {}

  [[nodiscard]] bool in_order() const noexcept { return in_order_; }

  // Takes the mean time of a step in a run that was made the way that `in_order` gave.
  void note(Duration step) noexcept {
    Duration& used = in_order_ ? ordered_step_ : shared_step_;
    Duration& unused = in_order_ ? shared_step_ : ordered_step_;
    used = step;
    // An old time may have been an outlier, so it fades until that way is tried again.
    unused = std::min(unused, step * greatest_ratio) * fading;
    in_order_ = step < short_step_ || (step < long_step_ && ordered_step_ < shared_step_);
  }

 private:
  static constexpr double greatest_ratio = 4;
  static constexpr double fading = 0.98;

  Duration short_step_;
  Duration long_step_;
  Duration ordered_step_{};
  Duration shared_step_{};
  bool in_order_ = false;
};

}  // namespace headrace::graph
