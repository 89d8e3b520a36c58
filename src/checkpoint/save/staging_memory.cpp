#include "checkpoint/save/staging_memory.h"

#include <algorithm>
#include <bit>
#include <cstdint>
#include <tuple>
#include <utility>

#include "base/errors.h"
#include "runtime/scheduler.h"
#include "storage/storage.h"
#include "transfer/copy_chain.h"

namespace headrace {
namespace {

constexpr std::size_t usual_block_bytes = 8 << 20;
// The caller of `save` queues a copy for each block, so from this size on they are larger.
constexpr std::size_t large_state_bytes = 512 << 20;
// A block is only partly filled at the end of a file, and where the tensors' timing changes.
constexpr std::size_t partly_filled_blocks = 4;

// Returns the staging memory that a state needs when each of its slices takes a whole block.
std::size_t padded_state_bytes(std::size_t state_bytes, std::size_t block_bytes) {
  return round_up(state_bytes, block_bytes) + (partly_filled_blocks * block_bytes);
}

}  // namespace

std::shared_ptr<Pool> StagingMemory::pool() {
  const std::scoped_lock lock(mutex_);
  return pool_;
}

// With at least four blocks in the budget, copying and writing overlap.
std::size_t StagingMemory::block_bytes_up_to(std::size_t largest) const noexcept {
  return budget_ ? std::clamp(std::bit_floor(*budget_ / 4), io_alignment, largest) : largest;
}

std::size_t StagingMemory::host_block_bytes() const noexcept {
  return block_bytes_up_to(usual_block_bytes);
}

std::size_t StagingMemory::choose_pinned_block_bytes(std::size_t state_bytes) const noexcept {
  if (pinned_block_bytes_ != 0) return pinned_block_bytes_;
  return block_bytes_up_to(state_bytes >= large_state_bytes ? CopyChain::chunk_bytes
                                                            : usual_block_bytes);
}

std::size_t StagingMemory::pinned_block_bytes(std::size_t state_bytes) {
  const std::scoped_lock lock(mutex_);
  return pinned_block_bytes_ = choose_pinned_block_bytes(state_bytes);
}

// Faulting in and pinning together run at about half the speed of the link.
bool StagingMemory::is_ready_for(std::size_t bytes, std::size_t already_taken) {
  std::unique_lock lock(mutex_);
  const std::size_t needed = padded_state_bytes(bytes, choose_pinned_block_bytes(bytes));
  lock.unlock();
  return already_taken + needed <= budget_.value_or(SIZE_MAX) && pool()->idle_bytes() >= bytes / 2;
}

Task StagingMemory::reserve(std::size_t state_bytes, Device device) {
  if (state_bytes > 0) {
    const std::size_t needed = padded_state_bytes(state_bytes, pinned_block_bytes(state_bytes));
    const std::shared_ptr<Pool> blocks = pool();
    blocks->set_budget(std::max(blocks->budget(), std::min(needed, budget_.value_or(needed))));
  }
  return fill(device);
}

Task StagingMemory::fill(Device device) {
  const std::scoped_lock lock(mutex_);
  if (closed_ || pinned_block_bytes_ == 0) return {};
  if (!filler_) filler_.emplace(Device(), 1, "checkpoint staging");
  const auto grow = [this, device, pool = pool_, block = pinned_block_bytes_] {
    std::ignore = attempt([&] {
      while (!closed_ && pool->grow(block, device)) {
      }
    });
  };
  // Not `submit`, which would make this part of a program's operation, such as an optimizer's step.
  return filled_ = submit_now(*filler_, {.run = grow, .name = "pin staging memory"});
}

void StagingMemory::close() {
  std::unique_lock lock(mutex_);
  if (closed_.exchange(true)) return;
  const auto dropped = std::tuple(std::exchange(pool_, std::make_shared<Pool>(0)),
                                  std::exchange(filler_, std::nullopt));
  const Task filled = filled_;
  lock.unlock();
  filled.settle();
}

}  // namespace headrace
