// This file opens the communicators that a device channel uses.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

#include "comm/channel/host_channel.h"
#include "comm/channel/watchdog.h"

namespace headrace {

// Holds one communicator of a vendor's library, with its calls' queue, log and watchdog.
class DeviceCommunicator {
 public:
  // Opens the communicator of the whole group. It blocks until all ranks have reached `request`.
  static std::shared_ptr<DeviceCommunicator> for_collectives(
      const std::shared_ptr<HostChannel>& host, const Request& request, const CallOptions& options);
  // Opens a communicator for the two ends of a message. It opens in the background, because ranks
  // that each send to the next would otherwise all block here.
  static std::shared_ptr<DeviceCommunicator> for_messages(const std::shared_ptr<HostChannel>& host,
                                                          const Request& request,
                                                          const CallOptions& options);
  DeviceCommunicator(Device device, std::shared_ptr<HostChannel> host,
                     std::shared_ptr<CallLog> calls);

  // Returns at least `bytes` of device memory, which the calls in this queue share.
  Tensor scratch_of(std::size_t bytes);

  CallQueue queue;
  std::shared_ptr<CallLog> log;
  std::shared_ptr<Watchdog> watchdog;
  Task opened;
  std::shared_ptr<Engine> engine;  // It is set once `opened` has succeeded.
  std::uint64_t submitted = 0;
  std::atomic<std::uint64_t> enqueued = 0;

 private:
  Device device_;
  // Only the last buffer is in use. The outgrown ones are kept, because freeing them would wait for
  // the device, and so for other ranks.
  std::vector<Tensor> scratch_;
};

}  // namespace headrace
