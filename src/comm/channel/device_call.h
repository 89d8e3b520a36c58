// One call on a device, from its announcement until the watchdog has seen it out.
#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>

#include "comm/channel/device_communicator.h"
#include "comm/channel/packed_call.h"

namespace headrace {

// What the device uses during a call, and goes when it has finished.
struct CallBuffers {
  // A replay is not in line with the link's other calls, so what is captured shares no scratch.
  CallBuffers(const Request& given, int rank, DeviceCommunicator& communicator, Stream on,
              bool is_captured = false);

  // Whether the copies around the call, or an engine's own, may wait for the stream.
  [[nodiscard]] bool blocks() const;

  OwnedRequest request;
  PackedCall packed;
  Stream stream;
  Tensor scratch;
  Piece filler;
};

// What a call's ops share. It does not hold the tensors. Whatever fails here ends the group.
class DeviceCall : public std::enable_shared_from_this<DeviceCall> {
 public:
  DeviceCall(std::shared_ptr<HostChannel> host, std::shared_ptr<DeviceCommunicator> communicator,
             const Request& request, std::optional<std::chrono::nanoseconds> timeout);

  // The same call, as a replay makes it.
  [[nodiscard]] std::shared_ptr<DeviceCall> for_replay() const;
  [[nodiscard]] DeviceCommunicator& communicator() const noexcept { return *communicator_; }

  void announce();
  // Throws unless every earlier call of the link has been enqueued.
  void check_sequence(std::uint64_t number) const;
  void enqueue(const std::shared_ptr<CallBuffers>& buffers) const;
  // For Op::verify.
  std::function<void()> verifier();
  // Has the link's watchdog follow the task that does the work.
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
