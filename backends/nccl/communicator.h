#pragma once

#include <atomic>
#include <exception>
#include <memory>
#include <mutex>

#include "headrace/device.h"
#include "headrace/engine.h"
#include "nccl/library.h"

namespace headrace::nccl {

// A non-blocking communicator, since only such a one can be aborted safely. One thread at a time is
// inside the library with it.
class Communicator {
 public:
  explicit Communicator(Device device) : device_(device), nccl_(library(device)) {}

  // These two wait for other ranks, and ask the caller meanwhile. A call has to only when it is the
  // first to need a connection.
  void join(const UniqueId& id, int rank, int size, CallContext& context);
  // A graph that captures the call keeps `tenure`.
  void run(const Call& call, const std::shared_ptr<void>& owner);
  // Throws a failure of queued work. Never blocks.
  void check();

  // Makes the calls above throw `cause`, even one that is waiting. At most once.
  void interrupt(const std::exception_ptr& cause) noexcept;
  // Lets queued work end and frees everything. After an interruption that work ends at once;
  // otherwise this may wait for other ranks. Either way it waits for the device.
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
  std::exception_ptr cause_;  // constant once `interrupted_` is set

  std::mutex mutex_;
  Handle handle_ = nullptr;
};

}  // namespace headrace::nccl
