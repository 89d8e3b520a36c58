#pragma once

#include <atomic>
#include <cstdint>
#include <exception>
#include <memory>
#include <mutex>
#include <optional>
#include <string_view>
#include <vector>

#include "core/race_check.h"
#include "core/range_index.h"
#include "core/scope.h"
#include "graph/schedule.h"

namespace headrace::graph {

// What has become of the steps of one run at a time: which have failed, and what they have used
// that they did not declare. Steps on different threads may report at once.
class RunState {
 public:
  explicit RunState(const Schedule& schedule);

  // Call before each run. Under the race check it throws if the plan leaves a race.
  void begin();
  // The failure of the first step in the list that had one. Call after each run.
  [[nodiscard]] std::exception_ptr end();

  // True if something that the step needs has failed, and then it counts as failed too.
  bool skips(OpIndex step) {
    return has_failure_.load(std::memory_order_relaxed) && inherit_failure(step);
  }
  void fail(OpIndex step, std::exception_ptr failure);
  bool has_failed(OpIndex step);

  void touch(OpIndex step, const Op& op, const Scope& scope);
  void use(OpIndex step, Resource resource, std::string_view what, std::string_view remedy);

 private:
  struct StepAccess {
    OpIndex step;
    Touch touch;
    std::shared_ptr<const void> holds{};  // or its memory could be reused, and seem to be shared
  };
  struct Use {
    Resource resource;
    OpIndex step;
  };

  bool inherit_failure(OpIndex step);
  // Throws if it races with another.
  void add(StepAccess access);
  [[nodiscard]] bool are_ordered(OpIndex one, OpIndex other) const;

  const Schedule& schedule_;
  const HappensBefore order_;

  std::mutex mutex_;
  std::atomic<bool> has_failure_ = false;
  std::vector<bool> has_failed_;
  OpIndex first_failed_ = 0;
  std::exception_ptr failure_;
  std::vector<Use> uses_;  // the last of each resource
  RangeIndex<std::shared_ptr<StepAccess>> readers_;
  RangeIndex<std::shared_ptr<StepAccess>> writers_;
};

// Makes the calling thread's calls part of a step.
class StepScope final : public Scope {
 public:
  explicit StepScope(RunState& run_state) noexcept : run_state_(run_state) {}

  void touch(const Op& op) override { run_state_.touch(step, op, *this); }
  void use(const void* resource, std::string_view what, std::string_view remedy) override {
    // On a device one thread issues every step, in the list's order.
    if (stream == nullptr) run_state_.use(step, resource, what, remedy);
  }

  OpIndex step = 0;

 private:
  RunState& run_state_;
};

}  // namespace headrace::graph
