// This file holds the state of one call on a device, from its announcement until the watchdog sees
// it end.
#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>

#include "comm/channel/device_communicator.h"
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

// Announces, enqueues, verifies and watches one call. It does not keep the tensors alive. Any
// failure here ends the group.
class DeviceCall : public std::enable_shared_from_this<DeviceCall> {
 public:
  DeviceCall(std::shared_ptr<HostChannel> host, std::shared_ptr<DeviceCommunicator> communicator,
             const Request& request, std::optional<std::chrono::nanoseconds> timeout);

  // Returns a new instance of this call, for one replay of a graph.
  [[nodiscard]] std::shared_ptr<DeviceCall> for_replay() const;
  [[nodiscard]] DeviceCommunicator& communicator() const noexcept { return *communicator_; }

  // Starts the host channel's check that the other ranks make the same call.
  void announce();
  // Fails the group unless every earlier call of the communicator has been enqueued.
  void check_sequence(std::uint64_t number) const;
  void enqueue(const std::shared_ptr<CallBuffers>& buffers) const;
  // Returns the function for Op::verify, which throws if the call's result cannot be trusted.
  std::function<void()> verifier();
  // Makes the communicator's watchdog follow `task`, which does the call's work, until it ends.
  void start_watchdog(const Task& task);

 private:
  void run(const std::shared_ptr<CallBuffers>& buffers) const;
  void verify() const;
  void watch(const Task& task) const;

  std::shared_ptr<HostChannel> host_;
  std::shared_ptr<DeviceCommunicator> communicator_;
  OwnedRequest request_;
  std::optional<std::chrono::nanoseconds> timeout_;
  Task announced_;
};

}  // namespace headrace
