#include "shard/plan_cache.h"

namespace headrace::shard {

std::shared_ptr<const ReshardPlan> PlanCache::plan_for(const ReshardSpec& spec) {
  const std::uint64_t digest = spec.digest();
  const std::scoped_lock lock(mutex_);
  if (const auto found = by_digest_.find(digest); found != by_digest_.end()) {
    plans_.splice(plans_.begin(), plans_, found->second);
    if (plans_.front()->spec == spec) return plans_.front();
    drop(plans_.begin());
  }
  auto plan = std::make_shared<const ReshardPlan>(spec, rank_);
  plans_.push_front(plan);
  by_digest_.emplace(digest, plans_.begin());
  bytes_ += plan->footprint();
  while (bytes_ > budget_) drop(std::prev(plans_.end()));
  return plan;
}

void PlanCache::drop(Plans::iterator plan) {
  bytes_ -= (*plan)->footprint();
  by_digest_.erase((*plan)->spec.digest());
  plans_.erase(plan);
}

}  // namespace headrace::shard
