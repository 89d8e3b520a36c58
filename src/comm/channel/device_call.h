// This file holds the state of one call on a device, from its start until the watchdog sees it end.
#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>

#include "comm/channel/device_communicator.h"
#include "comm/channel/device_wait.h"
#include "comm/channel/packed_call.h"

namespace headrace {

// Keeps alive the memory that the device uses during a call. It is dropped when the device has
// finished.
struct CallBuffers {
  // A captured call gets scratch memory of its own, because its replays are not ordered with the
  // communicator's other calls.
  CallBuffers(const Request& given, int rank, DeviceCommunicator& communicator, Stream on,
              bool is_captured = false);

  // Returns whether the packing copies, or the engine's own copies, may block until the stream is
  // idle.
  [[nodiscard]] bool blocks() const;

  OwnedRequest request;
  PackedCall packed;
  Stream stream;
  Tensor scratch;
  Piece filler;
};

// Logs, enqueues, verifies and watches one call. It does not keep the tensors alive. Any
// failure here ends the group.
class DeviceCall final : public Watchdog::Subject, public std::enable_shared_from_this<DeviceCall> {
 public:
  DeviceCall(std::shared_ptr<HostChannel> host, std::shared_ptr<DeviceCommunicator> communicator,
             std::shared_ptr<const LoggedCall> logged);

  // Returns a new instance of this call, for one replay of a graph.
  [[nodiscard]] std::shared_ptr<DeviceCall> for_replay() const;
  [[nodiscard]] DeviceCommunicator& communicator() const noexcept { return *communicator_; }

  // Adds the call to the communicator's log, to be compared with the other ranks' calls.
  void log();
  // Fails the group unless every earlier call of the communicator has been enqueued.
  void check_sequence(std::uint64_t number) const;
  void enqueue(const std::shared_ptr<CallBuffers>& buffers) const;
  // Returns the function for Op::verify, which throws if the call's result cannot be trusted.
  std::function<void()> verifier();
  // Makes the communicator's watchdog follow `task`, which does the call's work, until it ends.
  void start_watchdog(const Task& task);
  void check_progress() override;

 private:
  void run(const std::shared_ptr<CallBuffers>& buffers) const;
  void verify() const;

  std::shared_ptr<HostChannel> host_;
  std::shared_ptr<DeviceCommunicator> communicator_;
  std::shared_ptr<const LoggedCall> logged_;
  std::uint64_t number_ = 0;  // This is the call's number in the log.
  // The watchdog sets these when it first finds the call compared, and the oldest unfinished one.
  std::unique_ptr<DeviceWait> wait_;
  std::chrono::steady_clock::time_point wait_start_;
};

}  // namespace headrace
