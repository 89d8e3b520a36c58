#include "shard/subgroup_cache.h"

#include <chrono>

#include "comm/group_state.h"

namespace headrace::shard {
namespace {

constexpr std::chrono::seconds shutdown_timeout{5};

}  // namespace

Group SubgroupCache::of(const std::vector<int>& ranks) {
  if (ranks == ranks_.ranks()) return whole_;
  std::unique_lock lock(mutex_);
  if (const auto found = subgroups_.find(ranks); found != subgroups_.end()) return found->second;
  lock.unlock();
  std::vector<int> within;
  within.reserve(ranks.size());
  for (const int rank : ranks) within.push_back(static_cast<int>(*ranks_.position_of(rank)));
  Group group = *whole_.subgroup(within);
  lock.lock();
  return subgroups_.emplace(ranks, std::move(group)).first->second;
}

std::vector<Group> SubgroupCache::all() {
  const std::scoped_lock lock(mutex_);
  std::vector<Group> groups{whole_};
  for (const auto& [ranks, group] : subgroups_) groups.push_back(group);
  return groups;
}

void SubgroupCache::fail(const std::exception_ptr& cause) {
  for (const Group& group : all()) group.state().status().fail(cause);
}

void SubgroupCache::limit_waits() {
  for (const Group& group : all()) group.state().status().limit_waits(shutdown_timeout);
}

void SubgroupCache::close() {
  for (const Group& group : all()) group.close(shutdown_timeout);
}

}  // namespace headrace::shard
