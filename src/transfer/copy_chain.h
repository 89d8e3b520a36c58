// Keeps a long copy from monopolizing a device's copy engine.
#pragma once

#include <cstddef>
#include <utility>

#include "headrace/op.h"
#include "headrace/stream.h"
#include "headrace/task.h"

namespace headrace {

// Queues copies between a device and the host in order, and lets other streams' copies run between
// them.
//
// A copy engine ignores priorities, and serves one stream for as long as that has a copy ready. So
// after every `chunk_bytes`, the chain switches between its stream and an alternate stream, where
// the next copy waits for the previous one. All the copies can be queued at once. This class is not
// thread-safe.
class CopyChain {
 public:
  // A chunk takes 0.6 ms on PCIe 5, and switching streams after it costs under 1% of the bandwidth.
  static constexpr std::size_t chunk_bytes = 32 << 20;

  explicit CopyChain(Stream stream) noexcept : stream_(std::move(stream)) {}

  // Queues an op that moves `op.bytes`, which should be at most `chunk_bytes`. The op fails if an
  // earlier op of this chain has failed.
  Task submit(Op op);
  // Orders the chain's stream after all the ops so far.
  void join();

  // Returns true if any chain of this process has a pending op that a short copy may wait behind.
  static bool is_any_long_pending();

  [[nodiscard]] const Task& last() const noexcept { return last_; }

 private:
  Stream stream_;
  Task last_;
  bool on_alternate_ = false;  // The last op is on the alternate stream.
};

}  // namespace headrace
