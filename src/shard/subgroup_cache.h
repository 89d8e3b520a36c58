#pragma once

#include <exception>
#include <map>
#include <mutex>
#include <utility>
#include <vector>

#include "headrace/group.h"
#include "headrace/mesh.h"

namespace headrace::shard {

// A group, and the smaller ones that its copies have needed.
class SubgroupCache {
 public:
  // `ranks` are those of `whole`, as the job numbers them.
  SubgroupCache(Group whole, Mesh ranks) : whole_(std::move(whole)), ranks_(std::move(ranks)) {}

  [[nodiscard]] const Group& whole() const noexcept { return whole_; }
  [[nodiscard]] const Mesh& ranks() const noexcept { return ranks_; }
  // The first time, it blocks until those ranks have asked too.
  Group of(const std::vector<int>& ranks);

  // So that no other rank waits for a call that this one will not make.
  void fail(const std::exception_ptr& cause);
  // No wait outlasts a few seconds from now on.
  void limit_waits();
  void close();

 private:
  std::vector<Group> all();

  Group whole_;
  Mesh ranks_;
  std::mutex mutex_;
  std::map<std::vector<int>, Group> subgroups_;
};

}  // namespace headrace::shard
