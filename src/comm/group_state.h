// This file declares the state behind a Group handle, which routes each call to a channel.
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
  // Sets up a group. It blocks until all ranks have joined.
  static std::shared_ptr<State> form(PrefixStore store, int rank, GroupOptions options);

  // Validates a request, and starts it on the channel of its device.
  Task start(const Request& request, const CallOptions& options, std::shared_ptr<int> sender = {});
  // Starts sends and receives that progress together. They must be valid, and on one device.
  Task start_batch(std::vector<Request> messages, const CallOptions& options);
  // Completes a call that the program made. It tracks the task, and throws the failure of any
  // earlier call that nobody has observed. It throws only after this call has started, so that the
  // ranks stay in step.
  Task finish_call(Task task, const CallOptions& options) const;
  // Calls `start`, and then `finish_call`.
  Task call(const Request& request, const CallOptions& options);
  // Returns one task that ends after `tasks`, which have just been started on one device.
  Task join(std::vector<Task> tasks, const Order& order);
  [[nodiscard]] GroupStatus& status() const noexcept { return host->status; }
  // Returns null until a call has been made on a device.
  DeviceChannel* device_channel();

  OwnerProcess owner_process;
  PrefixStore store;
  std::shared_ptr<HostChannel> host;

 private:
  // Runs `launch`, which passes a call to its channel, with the checks and waits that all calls
  // share.
  template <typename Launch>
  Task start_on(Device device, const CallOptions& options, const Launch& launch);
  // Blocks for the program runs that use the group, because every rank has to make its calls in the
  // same order.
  void wait_for_programs(Device device) const;
  DeviceChannel& channel_of(Device device);
  // Returns the stream on which a batch waits for its messages, without delaying collectives or
  // other messages.
  Stream batch_stream(Device device);

  std::mutex mutex_;
  std::shared_ptr<DeviceChannel> device_;
  std::optional<Stream> host_batches_;
  std::optional<Stream> device_batches_;
};

}  // namespace headrace
