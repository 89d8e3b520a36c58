// This file declares the channel for a group's calls on device tensors.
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

// Runs a group's calls on one device, through the vendor's library. Each call is also logged, to be
// compared with the other ranks' calls, and a watchdog follows it until it ends. If either finds a
// failure, the library's work is aborted.
class DeviceChannel : public std::enable_shared_from_this<DeviceChannel> {
 public:
  DeviceChannel(std::shared_ptr<HostChannel> host, Device device);

  [[nodiscard]] Device device() const noexcept { return device_; }

  // Starts a call. The first collective blocks until all ranks have reached it.
  Task start(const Request& request, const CallOptions& options);
  // Queues a local op behind the collectives so far. At least one collective must have been
  // started.
  Task append(Op op, const Order& order);

  // Returns a task that ends once the collectives so far have ended.
  Task last_collective();
  // Waits for all calls, and releases the engines.
  void close();

 private:
  // Locks the channel's mutex. It throws if this thread already holds it, which happens when a
  // signal handler uses the group during a wait.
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
  // There is a communicator for each direction and peer, so that two ranks may both send before
  // they receive.
  std::map<std::pair<Operation, int>, std::shared_ptr<DeviceCommunicator>> messages_;
};

}  // namespace headrace
