#include "comm/channel/device_channel.h"

#include <algorithm>
#include <vector>

#include "base/errors.h"
#include "headrace/memory.h"
#include "runtime/stream_capture.h"
#include "runtime/task_state.h"
#include "transfer/copy_queues.h"
#include "transfer/copy_request.h"

namespace headrace {
namespace {

// A device faults on an element that is not aligned. A tensor with gaps is packed first.
void refuse_misaligned(const Request& request) {
  for (const auto side : {request.in, request.out}) {
    for (const Tensor& tensor : side) {
      if (tensor.is_row_major() && tensor.range().begin % size_of(tensor.dtype) != 0) {
        fail(Kind::invalid, "a reduction on ", tensor.device.name(), " needs aligned elements");
      }
    }
  }
}

// The points in the caller's streams that a call follows. Throws if one of them refuses us.
std::vector<Task> marks_for(const Order& order) {
  std::vector<Stream> streams = order.follows;
  if (order.stream && std::ranges::count(streams, *order.stream) == 0) {
    streams.push_back(*order.stream);
  }
  std::vector<Task> marks = marks_on(streams);
  for (const Task& mark : marks) {
    if (mark.unreported_failure()) mark.wait();
  }
  return marks;
}

}  // namespace

DeviceChannel::Turn::Turn(DeviceChannel& channel) : channel_(channel) {
  if (channel.is_my_turn()) {
    fail(Kind::invalid, "a signal handler cannot use a group while a call of it is waiting");
  }
  channel.mutex_.lock();
  channel.holder_ = std::this_thread::get_id();
}

DeviceChannel::Turn::~Turn() {
  channel_.holder_ = std::thread::id();
  channel_.mutex_.unlock();
}

DeviceChannel::DeviceChannel(std::shared_ptr<HostChannel> host, Device device)
    : host_(std::move(host)), device_(device) {}

Task DeviceChannel::start(const Request& request, const CallOptions& options) {
  const Turn turn(*this);
  host_->health.check();
  // Whatever refuses the call does so before the other ranks have heard of it.
  if (request.is_message() && request.peer == any_rank) {
    fail(Kind::invalid, "a receive on ", device_.name(), " must name its sender");
  }
  if (request.is_reduction()) refuse_misaligned(request);
  refuse_foreign_stream(options.order, device_);
  if (const auto stream = capturing_stream(device_, options.order.stream, options.order.follows)) {
    return capture(*stream, request, options);
  }
  std::vector<Task> marks = marks_for(options.order);

  if (request.is_message()) {
    const std::pair route(request.operation, request.peer);
    if (!messages_.contains(route)) {
      messages_.emplace(route, DeviceLink::for_messages(host_, request, options));
    }
    return launch(messages_.at(route), request, options, std::move(marks));
  }
  if (!collectives_) collectives_ = DeviceLink::for_collectives(*host_, request, options);
  if (request.is_reduction() &&
      !collectives_->engine->reduces(request.dtype(), request.reduction)) {
    return reduce_on_host(request, options);
  }
  return launch(collectives_, request, options, std::move(marks));
}

Task DeviceChannel::launch(const std::shared_ptr<DeviceLink>& link, const Request& request,
                           const CallOptions& options, std::vector<Task> marks) {
  const auto cargo = std::make_shared<Cargo>(request, host_->health.members.rank, *link,
                                             link->line.stream_for(options.order));
  const auto call = std::make_shared<DeviceCall>(host_, link, request, options.timeout);
  call->announce();
  Op op = request.declaration();
  op.blocks = cargo->blocks();
  // A caller that waited on its own stream would wait for other ranks, with no watchdog yet.
  const bool goes_beside = op.blocks && cargo->stream.state()->borrowed;
  if (goes_beside) cargo->stream = link->line.stream_for({});
  op.after = std::move(marks);
  op.after.push_back(link->opened);
  op.enqueue = [call, cargo, number = link->submitted++](hr_stream) {
    call->take_turn(number);
    call->enqueue(cargo);
  };
  op.verify = call->verifier();
  Task task = link->line.submit(std::move(op), {cargo->stream});
  call->post_watch(task);
  if (goes_beside) submit(*options.order.stream, {.after = {task}});
  return task;
}

// For the few reductions that the library lacks, such as those of bits.
Task DeviceChannel::reduce_on_host(const Request& request, const CallOptions& options) {
  const auto twins_of = [this](std::span<const Tensor> tensors) {
    std::vector<Tensor> twins;
    for (const Tensor& each : tensors)
      twins.push_back(empty_pinned(each.dtype, each.shape, device_));
    return twins;
  };
  const Order order{collectives_->line.stream_for(options.order), options.order.follows};
  const bool in_place = request.in.data() == request.out.data();
  const std::vector<Tensor> in = twins_of(request.in);
  const std::vector<Tensor> out = twins_of(in_place ? request.out.first(0) : request.out);
  Request on_host = request;
  on_host.in = in;
  on_host.out = in_place ? on_host.in : out;

  const Task down = CopyRequest::copy(in, request.in).start(order);
  const Task reduced = host_->start(on_host, {.timeout = options.timeout});
  const Task up = CopyRequest::copy(request.out, on_host.out).start(order);
  // A failure reaches later readers only through a task that someone holds, so this one writes.
  return collectives_->line.submit(
      {.writes = request.declaration().writes, .after = {down, reduced, up}}, order);
}

Task DeviceChannel::append(Op op, const Order& order) {
  const Turn turn(*this);
  host_->health.check();
  if (!collectives_) fail(Kind::invalid, "this group is closed");
  return collectives_->line.submit(std::move(op), order);
}

Task DeviceChannel::last_collective() {
  const Turn turn(*this);
  return collectives_ ? collectives_->line.last() : Task();
}

void DeviceChannel::close() {
  if (is_my_turn()) {  // a signal handler, with the links in use
    host_->health.give_up("has left the group");
    return;
  }
  const Turn turn(*this);
  std::vector<std::shared_ptr<DeviceLink>> links;
  if (collectives_) links.push_back(std::exchange(collectives_, {}));
  for (auto& [route, link] : std::exchange(messages_, {})) links.push_back(std::move(link));
  for (const auto& link : links) {
    link->watched.settle();
    link->line.last().settle();
  }
}

}  // namespace headrace
