// Caches reshard plans, since a job repeats the same copies at every step.
#pragma once

#include <cstddef>
#include <cstdint>
#include <list>
#include <memory>
#include <mutex>
#include <unordered_map>

#include "shard/reshard_plan.h"

namespace headrace::shard {

// Keeps one rank's plans within a memory budget, and evicts the least recently used. It is
// thread-safe.
class PlanCache {
 public:
  explicit PlanCache(int rank, std::size_t budget = 32 << 20) : rank_(rank), budget_(budget) {}

  std::shared_ptr<const ReshardPlan> plan_for(const ReshardSpec& spec);

 private:
  using Plans = std::list<std::shared_ptr<const ReshardPlan>>;

  void drop(Plans::iterator plan);

  int rank_;
  std::size_t budget_;
  std::mutex mutex_;
  std::size_t bytes_ = 0;
  // The most recently used plan is first.
  Plans plans_;
  std::unordered_map<std::uint64_t, Plans::iterator> by_digest_;
};

}  // namespace headrace::shard
