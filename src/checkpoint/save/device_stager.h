#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <mutex>
#include <span>
#include <unordered_map>
#include <vector>

#include "checkpoint/save/save_plan.h"
#include "headrace/checkpointer.h"
#include "memory/pool.h"
#include "transfer/copy_chain.h"

namespace headrace {

// One device's part in a snapshot: it fixes the tensors' values in the caller's stream order, and
// then brings them to the host on a stream of its own.
class DeviceSnapshot {
 public:
  // Decides the timing of this device's tensors, points those that fit in spare memory at a copy,
  // and queues that copy, and any fingerprints, on the caller's stream.
  DeviceSnapshot(std::span<Stored> stored, const DeviceUse& use, SnapshotMode mode, Stream offload);

  [[nodiscard]] Device device() const noexcept { return offload_.device(); }
  [[nodiscard]] const Stream& callers_stream() const noexcept { return callers_stream_; }
  [[nodiscard]] bool needs_fence() const noexcept { return !fingerprinted_.empty(); }
  // If so, every offload must be queued, and then `return_buffer` called, before `save` returns.
  [[nodiscard]] bool uses_buffer() const noexcept { return uses_buffer_; }

  // Queues copies into `block`. `reads_live` says whether they read any of the caller's own
  // tensors, and not only our copies. Thread-safe.
  Task offload(std::vector<hr_box> boxes, const Block& block, std::size_t bytes, bool reads_live);
  // Orders `stream` after the queued copies that read the caller's tensors. A timeline shows the
  // wait as `stall`.
  void hold_back(const Stream& stream, const char* stall);
  // Blocks until the buffer's stream has been ordered, on the device, after all that is queued.
  void return_buffer();
  // Blocks until all that has been queued has ended.
  void settle();
  // Waits for the device only if it cannot free in stream order.
  void release_memory() { copies_ = {}; }

  // Takes note of bytes [begin, end) of a tensor as they arrived. Thread-safe.
  void witness(const Stored& stored, std::size_t begin, std::size_t end, const std::byte* staged);
  // Throws unless what arrived is what the device held at the call.
  void verify() const;

 private:
  struct Fingerprint {
    std::size_t index;  // in `expected_`
    std::atomic<std::uint64_t> staged = 0;
  };

  Op copy_what_fits(std::span<Stored* const> tensors, const DeviceUse& use);
  Op take_fingerprints(std::span<Stored* const> tensors);
  // Copies a member under the mutex.
  Task locked(const Task& member);

  Stream callers_stream_;
  Stream offload_;
  Task started_;

  bool uses_buffer_ = false;
  Tensor copies_;  // where we allocated the memory ourselves
  Tensor expected_;
  std::unordered_map<const Stored*, Fingerprint> fingerprinted_;

  std::mutex mutex_;
  CopyChain chain_{offload_};
  Task last_;
  Task last_live_;
};

// Takes from the spare memory of `use` as much as a copy of `tensor` may have used.
void deduct(const Tensor& tensor, DeviceUse& use);

}  // namespace headrace
