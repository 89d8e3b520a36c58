#pragma once

#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "base/process.h"
#include "comm/channel/device_channel.h"
#include "comm/channel/host_channel.h"
#include "comm/common/prefix_store.h"
#include "headrace/group.h"

namespace headrace {

struct Group::State {
  // Blocks until all ranks have come.
  static std::shared_ptr<State> form(PrefixStore store, int rank, GroupOptions options);

  // Checks a request, and gives it to the channel of its device.
  Task start(const Request& request, const CallOptions& options, std::shared_ptr<int> sender = {});
  // The same for valid sends and receives on one device, which progress together.
  Task start_batch(std::vector<Request> messages, const CallOptions& options);
  // Ends a call that the program made. It tracks the task, and throws the failure of an earlier
  // call that nobody has observed. That comes after this call has been made, so the ranks stay in
  // step.
  Task finish_call(Task task, const CallOptions& options) const;
  // `start`, and then `conclude`.
  Task call(const Request& request, const CallOptions& options);
  // One task for several that have just been started on one device.
  Task join(std::vector<Task> tasks, const Order& order);
  [[nodiscard]] GroupStatus& status() const noexcept { return host->status; }
  // Null until a call has been made on a device.
  DeviceChannel* device_channel();

  OwnerProcess owner_process;
  PrefixStore store;
  std::shared_ptr<HostChannel> host;

 private:
  // What all calls do before and after `launch` gives them to their channel.
  template <typename Launch>
  Task start_on(Device device, const CallOptions& options, const Launch& launch);
  // Every rank has to make its calls in one order, so this blocks for the runs that use the group.
  void wait_for_programs(Device device) const;
  DeviceChannel& channel_of(Device device);
  // Where a batch waits for its messages, without holding up collectives or other messages.
  Stream batch_stream(Device device);

  std::mutex mutex_;
  std::shared_ptr<DeviceChannel> device_;
  std::optional<Stream> host_batches_;
  std::optional<Stream> device_batches_;
};

}  // namespace headrace
