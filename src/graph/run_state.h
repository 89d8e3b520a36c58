// Tracks the failures and the undeclared accesses of a program's current run.
#pragma once

#include <atomic>
#include <cstdint>
#include <exception>
#include <memory>
#include <mutex>
#include <optional>
#include <string_view>
#include <vector>

#include "graph/interpreted_work.h"
#include "graph/schedule.h"
#include "runtime/operation_scope.h"
#include "runtime/race_check.h"
#include "runtime/range_index.h"

namespace headrace::graph {

// Records which steps of a run have failed, and what they have used without declaring it. It serves
// one run at a time, and steps on different threads may report to it at once.
class RunState {
 public:
  explicit RunState(const Schedule& schedule);

  // Starts a run. If the race check is on, this throws when the stream assignment leaves a race.
  void begin();
  // Ends a run, and returns the failure of the earliest step in program order that failed.
  [[nodiscard]] std::exception_ptr end();

  // Returns true if a step that this one needs has failed. The skipped step then counts as failed
  // too.
  bool skips(OpIndex step) {
    return has_failure_.load(std::memory_order_relaxed) && inherit_failure(step);
  }
  void fail(OpIndex step, std::exception_ptr failure);
  bool has_failed(OpIndex step);

  // These record the memory of a library call inside a step, and a resource that a step uses. They
  // throw if another step that is not ordered with it conflicts.
  void touch(OpIndex step, const Op& op, const OperationScope& scope);
  void use(OpIndex step, Resource resource, std::string_view what, std::string_view remedy);

 private:
  struct StepAccess {
    OpIndex step;
    MemoryAccess touch;
    // This keeps the memory alive. Otherwise it could be reused, and appear to be shared.
    std::shared_ptr<const void> holds{};
  };
  struct Use {
    Resource resource;
    OpIndex step;
  };

  bool inherit_failure(OpIndex step);
  // Records an access, and throws if it races with an earlier one.
  void add(StepAccess access);
  [[nodiscard]] bool are_ordered(OpIndex one, OpIndex other) const;

  const Schedule& schedule_;
  const HappensBefore order_;

  std::mutex mutex_;
  std::atomic<bool> has_failure_ = false;
  std::vector<bool> has_failed_;
  OpIndex first_failed_ = 0;
  std::exception_ptr failure_;
  // This holds the last use of each resource.
  std::vector<Use> uses_;
  RangeIndex<std::shared_ptr<StepAccess>> readers_;
  RangeIndex<std::shared_ptr<StepAccess>> writers_;
};

// Makes the library calls of the current thread part of a step.
class StepScope final : public OperationScope {
 public:
  explicit StepScope(RunState& run_state) noexcept : run_state_(run_state) {}

  void touch(const Op& op) override { run_state_.touch(step, op, *this); }
  void use(const void* resource, std::string_view what, std::string_view remedy) override {
    // A device needs no check, since one thread issues every step in program order.
    if (stream == nullptr) run_state_.use(step, resource, what, remedy);
  }

  OpIndex step = 0;
  // The interpreted steps that a host thread runs in a row share this.
  std::unique_ptr<InterpretedWork::Session> session;

 private:
  RunState& run_state_;
};

}  // namespace headrace::graph
