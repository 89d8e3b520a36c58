#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

#include "comm/channel/host_channel.h"

namespace headrace {

// One communicator of a vendor's library, and the line in which its calls go.
class DeviceCommunicator {
 public:
  // Blocks until all ranks have come to `request`.
  static std::shared_ptr<DeviceCommunicator> for_collectives(HostChannel& host,
                                                             const Request& request,
                                                             const CallOptions& options);
  // Joins the two ends of a message. It opens in the background, or ranks that each send to the
  // next would all wait here.
  static std::shared_ptr<DeviceCommunicator> for_messages(const std::shared_ptr<HostChannel>& host,
                                                          const Request& request,
                                                          const CallOptions& options);
  explicit DeviceCommunicator(Device device);

  // At least `bytes` of device memory, which the calls in this line share.
  Tensor scratch_of(std::size_t bytes);

  CallQueue queue;
  Stream watchdog{{}, 0, "watchdog"};
  Task watched;  // the watchdog has seen every call out
  Task opened;
  std::shared_ptr<Engine> engine;  // once `opened` has succeeded
  std::uint64_t submitted = 0;
  std::atomic<std::uint64_t> enqueued = 0;

 private:
  Device device_;
  // The last is in use. Freeing the others would wait for the device, and so for other ranks.
  std::vector<Tensor> scratch_;
};

}  // namespace headrace
