#include "comm/channel/device_channel.h"

#include <vector>

#include "base/errors.h"
#include "headrace/memory.h"
#include "runtime/scheduler.h"
#include "runtime/stream_capture.h"
#include "runtime/task_state.h"
#include "transfer/copy_request.h"

namespace headrace {
namespace {

// Throws if a contiguous tensor is not aligned to its element size, because the device would fault.
// A tensor with gaps needs no check, because it is packed first.
void refuse_misaligned(const Request& request) {
  for (const auto side : {request.in, request.out}) {
    for (const Tensor& tensor : side) {
      if (tensor.is_row_major() && tensor.range().begin % size_of(tensor.dtype) != 0) {
        fail(Kind::invalid, "a reduction on ", tensor.device.name(),
             " needs elements that are aligned to ", size_of(tensor.dtype),
             " bytes; pass a copy of the tensor");
      }
    }
  }
}

// Returns marks on the streams that the call follows, apart from the one that it runs on. It throws
// if a stream refuses its mark.
std::vector<Task> marks_for(const Order& order) {
  std::vector<Task> marks;
  for (const Stream& stream : order.follows) {
    if (stream == order.stream) continue;
    const Task& mark = marks.emplace_back(submit_brief(stream, {}));
    if (mark.unreported_failure()) mark.wait();
  }
  return marks;
}

}  // namespace

DeviceChannel::Lock::Lock(DeviceChannel& channel) : channel_(channel) {
  if (channel.is_locked_by_this_thread()) {
    fail(Kind::invalid, "a signal handler cannot use a group that is waiting; set a flag instead");
  }
  channel.mutex_.lock();
  channel.holder_ = std::this_thread::get_id();
}

DeviceChannel::Lock::~Lock() {
  channel_.holder_ = std::thread::id();
  channel_.mutex_.unlock();
}

DeviceChannel::DeviceChannel(std::shared_ptr<HostChannel> host, Device device)
    : host_(std::move(host)), device_(device) {}

Task DeviceChannel::start(const Request& request, const CallOptions& options) {
  const Lock lock(*this);
  host_->status.check();
  // All checks that can refuse the call come before it is logged.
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
      messages_.emplace(route, DeviceCommunicator::for_messages(host_, request, options));
    }
    return launch(messages_.at(route), request, options, std::move(marks));
  }
  if (!collectives_) collectives_ = DeviceCommunicator::for_collectives(host_, request, options);
  if (request.is_reduction() &&
      !collectives_->engine->reduces(request.dtype(), request.reduction)) {
    return reduce_on_host(request, options);
  }
  return launch(collectives_, request, options, std::move(marks));
}

Task DeviceChannel::launch(const std::shared_ptr<DeviceCommunicator>& communicator,
                           const Request& request, const CallOptions& options,
                           std::vector<Task> marks) {
  const auto buffers =
      std::make_shared<CallBuffers>(request, host_->status.members.rank, *communicator,
                                    communicator->queue.stream_for(options.order));
  const auto call = std::make_shared<DeviceCall>(
      host_, communicator, std::make_shared<LoggedCall>(request, options.timeout));
  call->log();
  Op op = request.declaration();
  op.blocks = buffers->blocks();
  // A call that blocks runs on the queue's own stream. On a borrowed stream it would make the
  // caller wait for other ranks before the watchdog has started.
  const bool uses_own_stream = op.blocks && buffers->stream.state()->borrowed;
  if (uses_own_stream) {
    marks.push_back(submit(buffers->stream, {}));
    buffers->stream = communicator->queue.stream_for({});
  }
  op.after = std::move(marks);
  op.after.push_back(communicator->opened);
  op.enqueue = [call, buffers, number = communicator->submitted++](hr_stream) {
    call->check_sequence(number);
    call->enqueue(buffers);
  };
  op.verify = call->verifier();
  Task task = communicator->queue.submit(std::move(op), {buffers->stream});
  call->start_watchdog(task);
  if (uses_own_stream) submit(*options.order.stream, {.after = {task}});
  return task;
}

// Reduces through pinned host memory. This serves the few reductions that the library lacks, such
// as the bitwise ones.
Task DeviceChannel::reduce_on_host(const Request& request, const CallOptions& options) {
  const auto host_buffers_for = [this](std::span<const Tensor> tensors) {
    std::vector<Tensor> buffers;
    for (const Tensor& each : tensors)
      buffers.push_back(empty_pinned(each.dtype, each.shape, device_));
    return buffers;
  };
  const Order order{collectives_->queue.stream_for(options.order), options.order.follows};
  const bool in_place = request.in.data() == request.out.data();
  const std::vector<Tensor> in = host_buffers_for(request.in);
  const std::vector<Tensor> out = host_buffers_for(in_place ? request.out.first(0) : request.out);
  Request on_host = request;
  on_host.in = in;
  on_host.out = in_place ? on_host.in : out;

  const Task down = CopyRequest::copy(in, request.in).start(order);
  const Task reduced = host_->start(on_host, {.timeout = options.timeout});
  const Task up = CopyRequest::copy(request.out, on_host.out).start(order);
  // The returned task declares the writes, because a failure reaches later readers only through a
  // task that someone holds.
  return collectives_->queue.submit(
      {.writes = request.declaration().writes, .after = {down, reduced, up}}, order);
}

Task DeviceChannel::append(Op op, const Order& order) {
  const Lock lock(*this);
  host_->status.check();
  if (!collectives_) fail(Kind::invalid, "this group is closed; make a new one");
  return collectives_->queue.submit(std::move(op), order);
}

Task DeviceChannel::last_collective() {
  const Lock lock(*this);
  return collectives_ ? collectives_->queue.last() : Task();
}

void DeviceChannel::close() {
  // A signal handler has interrupted a call, so the communicators are in use.
  if (is_locked_by_this_thread()) {
    host_->status.fail_this_rank("has left the group");
    return;
  }
  const Lock lock(*this);
  std::vector<std::shared_ptr<DeviceCommunicator>> communicators;
  if (collectives_) communicators.push_back(std::exchange(collectives_, {}));
  for (auto& [route, communicator] : std::exchange(messages_, {}))
    communicators.push_back(std::move(communicator));
  for (const auto& communicator : communicators) {
    communicator->watchdog->finish();
    communicator->queue.last().settle();
  }
}

}  // namespace headrace
