// Follows one pass, and says at each of its events which copies to start and which memory to free.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <set>
#include <utility>
#include <vector>

#include "offload/activation_plan.h"

namespace headrace {

// With no plan it offloads every tensor, so that a first step needs no more memory than later ones.
// Moves that have no times stay `window` bytes behind the saves, and as far ahead of the uses.
// A pass may differ from its plan in any way, which can cost time but never a tensor.
//
// Tensors are numbered in the order of the calls to `save`. This class is not thread-safe.
class ActivationSchedule {
 public:
  // The caller does these in order. To release a tensor, it orders its stream after the offload
  // and drops the memory.
  struct Actions {
    std::vector<std::size_t> offload;
    std::vector<std::size_t> release;
    std::vector<std::size_t> fetch;
  };

  ActivationSchedule(std::optional<ActivationPlan> plan, std::size_t window);

  // An operation may save a tensor before it writes it, so a copy starts only at the save of
  // another `operation`, or at the end.
  Actions save(std::size_t ordinal, std::size_t bytes, std::int64_t operation);
  Actions end_forward();
  // Call this at a tensor's first use, after `end_forward`. It fetches that tensor too, if need be.
  Actions use(std::size_t tensor);
  // Records that a tensor's memory was still alive when it was to be fetched.
  void note_kept_alive(std::size_t tensor);

  [[nodiscard]] const ActivationTrace& trace() const noexcept { return trace_; }
  [[nodiscard]] bool is_planned() const noexcept { return plan_.has_value(); }

 private:
  // Pairs the point at which something is due with a tensor.
  using Due = std::set<std::pair<std::size_t, std::size_t>>;

  [[nodiscard]] bool is_timed() const noexcept { return plan_ && plan_->is_timed; }
  [[nodiscard]] std::size_t fetch_point(std::size_t tensor) const;
  void offload_written(Actions& actions);
  void release_due(std::size_t ordinal, Actions& actions);
  void fetch(std::size_t tensor, Actions& actions);

  std::optional<ActivationPlan> plan_;
  std::size_t window_;
  ActivationTrace trace_;
  std::int64_t operation_ = 0;
  std::size_t written_ = 0;  // The tensors before this one have their values.
  Due leaving_;
  Due on_host_;
  std::set<std::size_t> ahead_;  // These were fetched, and have not been used yet.
  std::size_t saved_bytes_ = 0;
  std::size_t ahead_bytes_ = 0;
};

}  // namespace headrace
