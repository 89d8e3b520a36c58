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

// Stages the tensors of one device. It captures their values in the order of the caller's stream,
// and then copies them to the host on a stream of its own.
class DeviceStager {
 public:
  // Sets the deadlines of this device's tensors, and points those that fit in spare memory at a
  // copy. It queues that copy, and any fingerprints, on the caller's stream.
  DeviceStager(std::span<WriteItem> item, const DeviceUse& use, SnapshotMode mode, Stream offload);

  [[nodiscard]] Device device() const noexcept { return offload_.device(); }
  [[nodiscard]] const Stream& callers_stream() const noexcept { return callers_stream_; }
  [[nodiscard]] bool needs_fence() const noexcept { return !fingerprinted_.empty(); }
  // Returns whether the copies are in the caller's buffer. If they are, every offload must be
  // queued, and `return_buffer` called, before `save` returns.
  [[nodiscard]] bool uses_buffer() const noexcept { return uses_buffer_; }

  // Queues copies into `block`, from any thread. `reads_live` says whether they read any of the
  // caller's own tensors.
  Task offload(std::vector<hr_box> boxes, const Block& block, std::size_t bytes, bool reads_live);
  // Orders `stream` after the queued copies that read the caller's tensors. A timeline shows the
  // wait as `stall`.
  void order_after_reads(const Stream& stream, const char* stall);
  // Blocks until the buffer's stream has been ordered, on the device, after all that is queued.
  void return_buffer();
  // Blocks until all that has been queued has ended.
  void settle();
  // Frees the copies. It waits for the device only if that cannot free in stream order.
  void release_memory() { copies_ = {}; }

  // Adds bytes [begin, end) of a tensor, as they were staged, to its fingerprint. It may be called
  // on any thread.
  void add_to_fingerprint(const WriteItem& item, std::size_t begin, std::size_t end,
                          const std::byte* staged);
  // Throws unless the staged bytes are those that the device held at the call.
  void verify() const;

 private:
  struct Fingerprint {
    std::size_t index;  // An index into `expected_`.
    std::atomic<std::uint64_t> staged = 0;
  };

  Op copy_what_fits(std::span<WriteItem* const> tensors, const DeviceUse& use);
  Op take_fingerprints(std::span<WriteItem* const> tensors);
  // Copies a member under the mutex.
  Task locked(const Task& member);

  Stream callers_stream_;
  Stream offload_;
  Task started_;

  bool uses_buffer_ = false;
  Tensor copies_;  // This is empty if the caller supplied the buffer.
  Tensor expected_;
  std::unordered_map<const WriteItem*, Fingerprint> fingerprinted_;

  std::mutex mutex_;
  CopyChain chain_{offload_};
  Task last_;
  Task last_live_;
};

// Reduces the spare memory of `use` by the size of a copy of `tensor`.
void deduct(const Tensor& tensor, DeviceUse& use);

}  // namespace headrace
