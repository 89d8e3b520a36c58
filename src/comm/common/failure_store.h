// This file finds absent and failed ranks for the network engines, which cannot name them.
#pragma once

#include <atomic>
#include <cstdint>
#include <exception>
#include <utility>
#include <vector>

#include "comm/common/members.h"
#include "comm/common/prefix_store.h"

namespace headrace {

// Lets waiting or failing ranks tell each other, through the store, which collective they have
// reached and why they aborted. If the store is unreachable, for example because the rank that
// hosted it has died, it is treated as having no information. This class is thread-safe.
class FailureStore {
 public:
  FailureStore(PrefixStore store, const Members& members)
      : store_(std::move(store)), members_(members) {}

  // Posts the number of the collective that this rank has reached. Collectives are numbered from 1.
  void report_progress(std::uint64_t collective) const noexcept;
  // Returns the ranks that have not reported reaching this collective.
  [[nodiscard]] std::vector<int> absent_ranks(std::uint64_t collective) const;

  // Posts why this rank aborts, unless it has already forwarded another rank's record.
  void publish_abort(const std::exception_ptr& cause) const noexcept;
  // Throws the abort record of one other rank, if that rank has posted one. Each value of `poll`
  // selects another rank, so that a large group does not overload the store. A rank that reads a
  // record posts it as its own, so that it spreads.
  void check_one_rank(int poll) const;
  void check_all_ranks() const;

 private:
  PrefixStore store_;
  const Members& members_;
  mutable std::atomic<bool> has_forwarded_ = false;
};

}  // namespace headrace
