#include "shard/circles.h"

#include <chrono>

#include "comm/group_state.h"

namespace headrace::shard {
namespace {

constexpr std::chrono::seconds grace{5};

}  // namespace

Group Circles::of(const std::vector<int>& ranks) {
  if (ranks == ranks_.ranks()) return whole_;
  std::unique_lock lock(mutex_);
  if (const auto found = smaller_.find(ranks); found != smaller_.end()) return found->second;
  lock.unlock();
  std::vector<int> within;
  within.reserve(ranks.size());
  for (const int rank : ranks) within.push_back(static_cast<int>(*ranks_.position_of(rank)));
  Group group = *whole_.subgroup(within);
  lock.lock();
  return smaller_.emplace(ranks, std::move(group)).first->second;
}

std::vector<Group> Circles::all() {
  const std::scoped_lock lock(mutex_);
  std::vector<Group> groups{whole_};
  for (const auto& [ranks, group] : smaller_) groups.push_back(group);
  return groups;
}

void Circles::fail(const std::exception_ptr& cause) {
  for (const Group& group : all()) group.state().health().fail(cause);
}

void Circles::limit_waits() {
  for (const Group& group : all()) group.state().health().limit_waits(grace);
}

void Circles::close() {
  for (const Group& group : all()) group.close(grace);
}

}  // namespace headrace::shard
