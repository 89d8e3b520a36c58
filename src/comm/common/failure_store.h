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
class Roll {
 public:
  Roll(Board board, const Members& members) : board_(std::move(board)), members_(members) {}

  // Collectives are numbered from 1.
  void report_presence(std::uint64_t collective) const noexcept;
  [[nodiscard]] std::vector<int> absentees(std::uint64_t collective) const;

  void give_verdict(const std::exception_ptr& cause) const noexcept;
  // Throws the verdict of one rank, another at each turn, so that a large group does not swamp the
  // store. Whoever hears a verdict passes it on.
  void listen(int turn) const;
  void listen_to_all() const;

 private:
  Board board_;
  const Members& members_;
  mutable std::atomic<bool> has_passed_on_ = false;
};

}  // namespace headrace
