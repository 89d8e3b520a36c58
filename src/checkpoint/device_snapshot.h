#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <mutex>
#include <span>
#include <unordered_map>
#include <vector>

#include "checkpoint/layout.h"
#include "headrace/checkpointer.h"
#include "memory/pool.h"
#include "transfer/copy_chain.h"

namespace headrace {

// One device's part in a snapshot: it fixes the tensors' values in the caller's stream order, and
// then brings them to the host on a stream of its own.
class DeviceSnapshot {
 public:
  // Decides the timing of this device's tensors, points those that fit in spare memory at a copy,
  // and queues that copy, or the fingerprints, on the caller's stream.
  DeviceSnapshot(std::span<Stored> stored, const DeviceUse& use, SnapshotMode mode, Stream offload);

  [[nodiscard]] Device device() const noexcept { return offload_.device(); }
  [[nodiscard]] const Stream& callers_stream() const noexcept { return callers_stream_; }
  [[nodiscard]] bool needs_fence() const noexcept { return !fingerprinted_.empty(); }

  // Queues copies into `block`. Thread-safe.
  Task offload(std::vector<hr_box> boxes, const Block& block, std::size_t bytes);
  // Orders `stream` after all that has been queued. A timeline shows the wait as `stall`.
  void hold_back(const Stream& stream, const char* stall);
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

  Op copy_what_fits(std::span<Stored* const> tensors, std::size_t spare_bytes);
  Op take_fingerprints(std::span<Stored* const> tensors);
  Task last_offload();

  Stream callers_stream_;
  Stream offload_;
  Task started_;

  Tensor copies_;
  Tensor expected_;
  std::unordered_map<const Stored*, Fingerprint> fingerprinted_;

  std::mutex mutex_;
  CopyChain chain_{offload_};
  Task last_;
};

}  // namespace headrace
