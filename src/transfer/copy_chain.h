#pragma once

#include <cstddef>
#include <utility>

#include "headrace/op.h"
#include "headrace/stream.h"
#include "headrace/task.h"

namespace headrace {

// Queues copies between a device and the host in order, so that other streams' copies can pass.
//
// A copy engine ignores priorities, and stays with a stream for as long as that has a copy ready.
// So after each `chunk_bytes` the chain changes between its stream and a second one, and the next
// copy waits there for the one before. All the copies can be queued at once. Not thread-safe.
class CopyChain {
 public:
  // This takes 0.6 ms on PCIe 5, and changing streams after it costs under 1% of the bandwidth.
  static constexpr std::size_t chunk_bytes = 32 << 20;

  explicit CopyChain(Stream stream) noexcept : stream_(std::move(stream)) {}

  // Queues an op that moves `op.bytes`, which should be at most a chunk. It fails if an earlier op
  // of this chain has.
  Task submit(Op op);
  // Orders the chain's stream after all the ops so far.
  void join();

  [[nodiscard]] const Task& last() const noexcept { return last_; }

 private:
  Stream stream_;
  Task last_;
  bool on_alternate_ = false;  // the last op is on the second stream
};

}  // namespace headrace
