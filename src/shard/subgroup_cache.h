// Keeps the subgroups that resharding forms, so that each is formed only once.
#pragma once

#include <exception>
#include <map>
#include <mutex>
#include <utility>
#include <vector>

#include "headrace/group.h"
#include "headrace/mesh.h"

namespace headrace::shard {

// Holds a group, and those of its subgroups that copies have needed so far.
class SubgroupCache {
 public:
  // `ranks` lists the members of `whole` by their ranks in the job.
  SubgroupCache(Group whole, Mesh ranks) : whole_(std::move(whole)), ranks_(std::move(ranks)) {}

  [[nodiscard]] const Group& whole() const noexcept { return whole_; }
  [[nodiscard]] const Mesh& ranks() const noexcept { return ranks_; }
  // Returns the subgroup of these ranks of the job. The first call blocks until they have all made
  // it.
  Group of(const std::vector<int>& ranks);

  // Fails every group, so that no other rank waits for a call that this rank will not make.
  void fail(const std::exception_ptr& cause);
  // Limits every wait on these groups to a few seconds from now on.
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
