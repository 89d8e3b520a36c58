#include "comm/group_state.h"

#include <utility>

#include "comm/forming.h"
#include "core/capture.h"
#include "core/fail.h"
#include "core/scheduler.h"
#include "core/scope.h"

namespace headrace {

std::shared_ptr<Group::State> Group::State::form(Board board, int rank, GroupOptions options) {
  Members members{rank, options.job_ranks};
  auto engine = form_group(board, members, options);
  // In a forked child, going would tell the other ranks that the parent has left.
  std::shared_ptr<State> state(new State, [](State* dropped) {
    if (dropped->birth.inherited()) return abandon(std::shared_ptr<State>(dropped));
    delete dropped;
  });
  state->board = std::move(board);
  state->host =
      std::make_shared<HostChannel>(std::move(engine), std::move(members), std::move(options));
  return state;
}

Task Group::State::start(const Request& request, const CallOptions& options,
                         std::shared_ptr<int> sender) {
  if (birth.inherited()) fail(Kind::invalid, "this group belongs to the parent process");
  if (options.timeout && options.timeout->count() < 0)
    fail(Kind::invalid, "a timeout cannot be negative");
  request.validate();
  if (sender) *sender = request.peer;

  const Device& device = request.device();
  take_turn_with_programs(device);
  try {
    Task task = device.is_host() ? host->start(request, options, std::move(sender))
                                 : channel_of(device).start(request, options);
    if (options.blocking && task.state()) {
      health().settle(task);
      task.wait();
    }
    return task;
  } catch (...) {
    health().unobserved->observe(std::current_exception());
    throw;
  }
}

Task Group::State::conclude(Task task, const CallOptions& options) const {
  using enum UnobservedFailures::Tasks;
  UnobservedFailures& unobserved = *health().unobserved;
  if (!options.blocking) unobserved.track(task);
  unobserved.raise(options.blocking ? all : dropped);
  return task;
}

Task Group::State::call(const Request& request, const CallOptions& options) {
  return conclude(start(request, options), options);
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

void Group::State::take_turn_with_programs(Device device) const {
  if (Scope* scope = Scope::current()) {
    if (scope->is_captured && device.is_host()) {
      fail(Kind::invalid, "it calls a group on the host; do that before or after the replay");
    }
    scope->use(this, "the same group", "declare the group in each");
  }
  if (scheduler().is_clear()) return;
  const auto address = reinterpret_cast<std::uintptr_t>(this);
  for (const Task& run : conflicts({{address, address + 1}}, {})) health().settle(run);
}

DeviceChannel* Group::State::device_channel() {
  const std::scoped_lock lock(mutex_);
  return device_.get();
}

DeviceChannel& Group::State::channel_of(Device device) {
  const std::scoped_lock lock(mutex_);
  if (!device_) device_ = std::make_shared<DeviceChannel>(host, device);
  if (device_->device() != device) {
    fail(Kind::invalid, "a rank has one device in a group: this one has used ",
         device_->device().name(), ", so it cannot use ", device.name());
  }
  return *device_;
}

}  // namespace headrace
