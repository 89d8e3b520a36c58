// This file manages the life of one NCCL communicator: joining, calls, failures and release.
#pragma once

#include <atomic>
#include <exception>
#include <memory>
#include <mutex>

#include "headrace/device.h"
#include "headrace/engine.h"
#include "nccl/library.h"

namespace headrace::nccl {

// Wraps an NCCL communicator. It uses non-blocking mode, the only mode that can be aborted safely.
// A mutex lets one thread at a time call NCCL with it.
class Communicator {
 public:
  explicit Communicator(Device device) : device_(device), nccl_(library(device)) {}

  // Waits until all ranks have joined, and polls `context` meanwhile.
  void join(const UniqueId& id, int rank, int size, CallContext& context);
  // Enqueues a call. It waits for other ranks, polling the call's context, only if the call is the
  // first to need a connection. A graph that captures the call keeps `owner` alive.
  void run(const Call& call, const std::shared_ptr<void>& owner);
  // Throws if queued work has failed. It never blocks.
  void check();

  // Makes the methods above throw `cause`, even if they are already waiting. Call it at most once.
  void interrupt(const std::exception_ptr& cause) noexcept;
  // Lets queued work end, and frees the communicator. It always waits for the device. After
  // `interrupt` the work is aborted; otherwise it may also wait for other ranks.
  void release() noexcept;

 private:
  [[nodiscard]] bool is_in_progress() const;
  template <typename KeepWaiting>
  void await(const KeepWaiting& keep_waiting) const;
  void throw_if_interrupted() const;
  void finalize_and_destroy();

  Device device_;
  const Library& nccl_;
  std::atomic<bool> interrupted_ = false;
  std::exception_ptr cause_;  // It is constant once `interrupted_` is set.

  std::mutex mutex_;
  Handle handle_ = nullptr;
};

}  // namespace headrace::nccl
