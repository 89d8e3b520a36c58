// A pool of pinned host memory with a byte budget.
#pragma once

#include <condition_variable>
#include <cstddef>
#include <map>
#include <memory>
#include <mutex>

#include "base/process.h"
#include "memory/pages.h"

namespace headrace {

// A block returns to its pool when its last owner drops it. An op that uses a block owns it, so a
// block is never reused while a stream may still access it.
using Block = std::shared_ptr<Pages>;

// Recycles staging memory, because faulting it in and pinning it cost many times more than filling
// it. Used and idle blocks together stay within the budget. A pool must be owned by a shared_ptr.
class Pool : public std::enable_shared_from_this<Pool> {
 public:
  explicit Pool(std::size_t budget) : budget_(budget) {}

  // Returns how much of the budget a block of `bytes` takes. Sizes are rounded up to whole pages,
  // and otherwise by less than a quarter, so that blocks can be reused.
  static std::size_t charge(std::size_t bytes) noexcept;

  // Waits until the budget has room, and returns a block that is pinned for `device`. A new block
  // is placed on the device's NUMA node.
  Block acquire(std::size_t bytes, Device device = {});
  // These two throw instead of waiting. A reservation takes budget, but allocates no memory.
  Block acquire_now(std::size_t bytes, Device device = {});
  std::shared_ptr<const void> reserve_now(std::size_t bytes);
  // Adds one idle block. Returns false if it does not fit in the budget beside the existing blocks.
  bool grow(std::size_t bytes, Device device);
  std::size_t idle_bytes();

  // Changes the budget. Idle blocks that exceed a lower budget are freed at the next acquisition.
  void set_budget(std::size_t budget);
  std::size_t budget();

 private:
  // Counts `bytes` as in use. If `reuse` is set and there is an idle block of that size, returns
  // it.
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
