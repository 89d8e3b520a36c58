#pragma once

#include <cstddef>
#include <cstdint>
#include <list>
#include <memory>
#include <mutex>
#include <unordered_map>

#include "shard/reshard_plan.h"

namespace headrace::shard {

// One rank's plans, as far as they fit a budget: the least recently used go first. Thread-safe.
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
  Plans plans_;  // the latest first
  std::unordered_map<std::uint64_t, Plans::iterator> by_digest_;
};

}  // namespace headrace::shard
