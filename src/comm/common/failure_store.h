#pragma once

#include <atomic>
#include <cstdint>
#include <exception>
#include <utility>
#include <vector>

#include "comm/common/members.h"
#include "comm/common/prefix_store.h"

namespace headrace {

// What ranks in trouble tell each other through the store: how far each has come, and why it gave
// up. The store may have gone with the rank that held it, and is then taken to be silent.
// Thread-safe.
class FailureStore {
 public:
  FailureStore(PrefixStore store, const Members& members)
      : store_(std::move(store)), members_(members) {}

  // Collectives are numbered from 1.
  void report_progress(std::uint64_t collective) const noexcept;
  [[nodiscard]] std::vector<int> absent_ranks(std::uint64_t collective) const;

  void publish_abort(const std::exception_ptr& cause) const noexcept;
  // Throws the verdict of one rank, another at each turn, so that a large group does not swamp the
  // store. Whoever hears a verdict passes it on.
  void check_one_rank(int poll) const;
  void check_all_ranks() const;

 private:
  PrefixStore store_;
  const Members& members_;
  mutable std::atomic<bool> has_forwarded_ = false;
};

}  // namespace headrace
