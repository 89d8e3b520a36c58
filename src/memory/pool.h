#pragma once

#include <condition_variable>
#include <cstddef>
#include <map>
#include <memory>
#include <mutex>

#include "base/process.h"
#include "memory/pages.h"

namespace headrace {

// Goes back to its pool when the last holder drops it. An op that uses a block holds it, so a block
// is never reused while a stream may still touch it.
using Block = std::shared_ptr<Pages>;

// Recycles staging memory, because faulting and pinning it cost many times more than filling it.
// Blocks in use and idle ones together stay within the budget. Must be owned by a shared_ptr.
class Pool : public std::enable_shared_from_this<Pool> {
 public:
  explicit Pool(std::size_t budget) : budget_(budget) {}

  // What a block of `bytes` counts for: it is rounded up by less than a quarter, to be reusable.
  static std::size_t charge(std::size_t bytes) noexcept;

  // Blocks until there is room. The block is pinned for `device`, and a new one is on its NUMA
  // node.
  Block acquire(std::size_t bytes, Device device = {});
  // These throw if there is no room now. A reservation takes room, and no memory.
  Block acquire_now(std::size_t bytes, Device device = {});
  std::shared_ptr<const void> reserve_now(std::size_t bytes);
  // Makes one more idle block, or gives false if the budget has no room for it beside the others.
  bool grow(std::size_t bytes, Device device);
  std::size_t idle_bytes();

  // Idle blocks over a lower budget go at the next acquisition.
  void set_budget(std::size_t budget);
  std::size_t budget();

 private:
  // Counts `bytes` as in use. Gives an idle block of that size if there is one and `reuse` is set.
  std::unique_ptr<Pages> claim(std::size_t bytes, bool may_wait, bool reuse);
  Block make_block(std::size_t bytes, Device device, std::unique_ptr<Pages> pages);
  void release(std::size_t bytes, std::unique_ptr<Pages> pages) noexcept;

  OwnerProcess owner_process_;
  std::mutex mutex_;
  std::condition_variable released_;
  std::size_t budget_;
  std::size_t in_use_ = 0;
  std::size_t idle_bytes_ = 0;
  std::multimap<std::size_t, std::unique_ptr<Pages>> idle_;
};

}  // namespace headrace
