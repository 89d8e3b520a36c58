#pragma once

#include <atomic>
#include <cstddef>
#include <memory>
#include <mutex>
#include <optional>

#include "headrace/stream.h"
#include "headrace/task.h"
#include "memory/pool.h"

namespace headrace {

// The host memory that one checkpointer's saves are staged in. For a state on a device, it is
// faulted in and pinned ahead of the saves, on a thread of its own. Thread-safe.
class StagingMemory {
 public:
  explicit StagingMemory(std::optional<std::size_t> budget) : budget_(budget) {}
  StagingMemory(const StagingMemory&) = delete;
  StagingMemory& operator=(const StagingMemory&) = delete;
  ~StagingMemory() { close(); }

  [[nodiscard]] std::shared_ptr<Pool> pool();

  // The size of a full block for a state on the host.
  [[nodiscard]] std::size_t host_block_bytes() const noexcept;
  // The size of every block for a state that is partly on a device. The first call fixes it, since
  // unpinning a block to make room for one of another size would wait for the device.
  std::size_t pinned_block_bytes(std::size_t state_bytes);

  // Whether a save can have blocks for `bytes` at its call without waiting for storage, and with
  // so few left to pin that the offload would not keep up with the pinning anyway.
  [[nodiscard]] bool is_ready_for(std::size_t bytes, std::size_t already_taken);

  // Raises the pool's budget to what a state of this size needs, and then fills the pool.
  Task reserve(std::size_t state_bytes, Device device);
  // Adds pinned blocks in the background until the pool's budget is reached. The task never fails:
  // if memory is short, the next save reports that.
  Task fill(Device device);

  // Stops filling, and gives up the memory that is not in use.
  void close();

 private:
  [[nodiscard]] std::size_t block_bytes_up_to(std::size_t largest) const noexcept;
  // What `pinned_block_bytes` would return, without fixing it. The caller holds `mutex_`.
  [[nodiscard]] std::size_t choose_pinned_block_bytes(std::size_t state_bytes) const noexcept;

  const std::optional<std::size_t> budget_;
  std::atomic<bool> closed_ = false;

  std::mutex mutex_;
  std::shared_ptr<Pool> pool_ = std::make_shared<Pool>(0);
  std::size_t pinned_block_bytes_ = 0;
  std::optional<Stream> filler_;
  Task filled_;
};

}  // namespace headrace
