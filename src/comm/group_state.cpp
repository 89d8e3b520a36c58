#include "comm/group_state.h"

#include <algorithm>
#include <utility>

#include "base/errors.h"
#include "comm/bootstrap.h"
#include "runtime/operation_scope.h"
#include "runtime/scheduler.h"
#include "runtime/stream_capture.h"

namespace headrace {

std::shared_ptr<Group::State> Group::State::form(PrefixStore store, int rank,
                                                 GroupOptions options) {
  Members members{rank, options.job_ranks};
  auto engine = bootstrap_group(store, members, options);
  // A forked child never destroys the state, because that would tell the other ranks that the
  // parent has left.
  std::shared_ptr<State> state(new State, [](State* dropped) {
    if (dropped->owner_process.inherited()) return abandon(std::shared_ptr<State>(dropped));
    delete dropped;
  });
  state->store = std::move(store);
  state->host =
      std::make_shared<HostChannel>(std::move(engine), std::move(members), std::move(options));
  return state;
}

template <typename Launch>
Task Group::State::start_on(Device device, const CallOptions& options, const Launch& launch) {
  if (owner_process.inherited())
    fail(Kind::invalid, "this group belongs to the parent process; a forked child cannot use it");
  if (options.timeout && options.timeout->count() < 0)
    fail(Kind::invalid, "a timeout cannot be negative, but is ", in_seconds(*options.timeout));
  wait_for_programs(device);
  try {
    Task task = launch();
    if (options.blocking && task.state()) {
      status().settle(task);
      task.wait();
    }
    return task;
  } catch (...) {
    status().unobserved->observe(std::current_exception());
    throw;
  }
}

Task Group::State::start(const Request& request, const CallOptions& options,
                         std::shared_ptr<int> sender) {
  request.validate();
  if (sender) *sender = request.peer;
  const Device& device = request.device();
  return start_on(device, options, [&] {
    return device.is_host() ? host->start(request, options, std::move(sender))
                            : channel_of(device).start(request, options);
  });
}

// On a device, messages have a communicator and a stream for each peer and direction, so no message
// of a batch waits for another. Kernels may still run in launch order, in a graph or where streams
// share a hardware queue. Every rank therefore launches its messages sorted by sender and then by
// receiver. The first unfinished message in that order is then the next one on both of its devices.
//
// The library's own grouping (ncclGroupStart) would need one communicator for both directions.
// Single messages would have to use it too, because PyTorch's pipeline schedules match them with
// batches, and then two single sends that cross would deadlock.
Task Group::State::start_batch(std::vector<Request> messages, const CallOptions& options) {
  const int rank = status().members.rank;
  std::ranges::stable_sort(messages, {}, [rank](const Request& each) {
    return each.operation == Operation::send ? std::pair(rank, each.peer)
                                             : std::pair(each.peer, rank);
  });
  const Device device = messages.front().device();
  const Order& order = options.order;
  return start_on(device, options, [&] {
    refuse_foreign_stream(order, device);
    const auto capturing = capturing_stream(device, order.stream, order.follows);
    CallOptions each{capturing && options.blocking, {.follows = order.follows}, options.timeout};
    if (order.stream) each.order.follows.push_back(*order.stream);
    Op all;
    for (const Request& message : messages) {
      all.after.push_back(device.is_host() ? host->start(message, each)
                                           : channel_of(device).start(message, each));
    }
    if (capturing) return all.after.back();
    return submit(order.stream ? *order.stream : batch_stream(device), std::move(all));
  });
}

Stream Group::State::batch_stream(Device device) {
  const std::scoped_lock lock(mutex_);
  std::optional<Stream>& stream = device.is_host() ? host_batches_ : device_batches_;
  return stream ? *stream : stream.emplace(device, 0, "batches");
}

Task Group::State::finish_call(Task task, const CallOptions& options) const {
  using enum UnobservedFailures::Tasks;
  UnobservedFailures& unobserved = *status().unobserved;
  if (!options.blocking) unobserved.track(task);
  unobserved.raise(options.blocking ? all : dropped);
  return task;
}

Task Group::State::call(const Request& request, const CallOptions& options) {
  return finish_call(start(request, options), options);
}

Task Group::State::join(std::vector<Task> tasks, const Order& order) {
  const Device device = tasks.front().device();
  Op op{.after = std::move(tasks)};
  if (const auto capturing = capturing_stream(device, order.stream, order.follows)) {
    return record(*capturing, op);
  }
  return device.is_host() ? host->append(std::move(op), order)
                          : channel_of(device).append(std::move(op), order);
}

void Group::State::wait_for_programs(Device device) const {
  if (OperationScope* scope = OperationScope::current()) {
    if (scope->is_captured && device.is_host()) {
      fail(Kind::invalid, "it calls a group on the host; do that before or after the replay");
    }
    scope->use(this, "the same group", "declare the group in each");
  }
  if (scheduler().is_clear()) return;
  const auto address = reinterpret_cast<std::uintptr_t>(this);
  for (const Task& run : conflicts({{address, address + 1}}, {})) status().settle(run);
}

DeviceChannel* Group::State::device_channel() {
  const std::scoped_lock lock(mutex_);
  return device_.get();
}

DeviceChannel& Group::State::channel_of(Device device) {
  const std::scoped_lock lock(mutex_);
  if (!device_) device_ = std::make_shared<DeviceChannel>(host, device);
  if (device_->device() != device) {
    fail(Kind::invalid, "a rank has one device in a group: this rank has used ",
         device_->device().name(), ", so make another group for ", device.name());
  }
  return *device_;
}

}  // namespace headrace
