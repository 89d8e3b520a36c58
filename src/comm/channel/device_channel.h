#pragma once

#include <atomic>
#include <map>
#include <memory>
#include <mutex>
#include <thread>
#include <utility>
#include <vector>

#include "comm/channel/device_call.h"
#include "comm/channel/device_communicator.h"
#include "comm/channel/host_channel.h"
#include "runtime/operation_scope.h"

namespace headrace {

// Runs a group's calls on one device, through the vendor's library. Each is also announced on the
// host channel, and watched until it ends; a failure of either aborts the library's work.
class DeviceChannel : public std::enable_shared_from_this<DeviceChannel> {
 public:
  DeviceChannel(std::shared_ptr<HostChannel> host, Device device);

  [[nodiscard]] Device device() const noexcept { return device_; }

  // The first collective blocks until all ranks have come to it.
  Task start(const Request& request, const CallOptions& options);
  // Puts an op of this rank alone behind the collectives so far, of which there must be one.
  Task append(Op op, const Order& order);

  // Ends when the collectives so far have.
  Task last_collective();
  // Blocks for all calls, and lets the engines go.
  void close();

 private:
  // Holds the mutex. A signal handler may run meanwhile, on the same thread.
  class Lock {
   public:
    explicit Lock(DeviceChannel& channel);
    Lock(const Lock&) = delete;
    Lock& operator=(const Lock&) = delete;
    ~Lock();

   private:
    DeviceChannel& channel_;
  };

  Task launch(const std::shared_ptr<DeviceCommunicator>& communicator, const Request& request,
              const CallOptions& options, std::vector<Task> marks);
  Task capture(const Stream& stream, const Request& request, const CallOptions& options);
  ReplayCallbacks replay_hook(const DeviceCall& captured, const Stream& launching);
  Task reduce_on_host(const Request& request, const CallOptions& options);
  [[nodiscard]] bool is_locked_by_this_thread() const {
    return holder_ == std::this_thread::get_id();
  }

  std::shared_ptr<HostChannel> host_;
  Device device_;

  std::mutex mutex_;
  std::atomic<std::thread::id> holder_;
  std::shared_ptr<DeviceCommunicator> collectives_;
  // One for each direction and peer, so that two ranks may both send before they receive.
  std::map<std::pair<Operation, int>, std::shared_ptr<DeviceCommunicator>> messages_;
};

}  // namespace headrace
