// This file implements the part of DeviceChannel that captures calls into a graph.
#include <utility>

#include "base/errors.h"
#include "comm/channel/device_channel.h"
#include "runtime/stream_capture.h"

namespace headrace {

Task DeviceChannel::capture(const Stream& stream, const Request& request,
                            const CallOptions& options) {
  std::shared_ptr<DeviceCommunicator> communicator = request.is_message() ? nullptr : collectives_;
  const auto route = messages_.find({request.operation, request.peer});
  if (route != messages_.end()) communicator = route->second;

  const auto refuse = [&](const char* why) {
    fail(Kind::invalid, "a graph cannot capture this ", name_of(request.operation), ": ", why);
  };
  if (options.blocking) refuse("it makes the host wait; leave out `blocking`");
  if (!communicator)
    refuse("the ranks have yet to connect; make the same call once before the capture");
  communicator->queue.last().settle();  // Only one thread at a time may be in the library.
  communicator->opened.wait();
  if (!communicator->engine->traits().can_be_captured)
    refuse("its library has no graphs; make the call outside the graph");
  if (request.is_reduction() &&
      !communicator->engine->reduces(request.dtype(), request.reduction)) {
    refuse("that reduction is made on the host; use another, or make it outside the graph");
  }

  const auto buffers = std::make_shared<CallBuffers>(request, host_->status.members.rank,
                                                     *communicator, stream, true);
  const auto call = std::make_shared<DeviceCall>(
      host_, communicator, std::make_shared<LoggedCall>(request, options.timeout));
  Op op = request.declaration();
  op.enqueue = [&](hr_stream) { call->enqueue(buffers); };
  op.holds = std::make_shared<decltype(std::pair(buffers, communicator))>(buffers, communicator);
  Task task = record(stream, op);
  if (const OperationScope* scope = OperationScope::current();
      scope != nullptr && scope->replay_hooks != nullptr) {
    scope->replay_hooks->emplace_back([self = shared_from_this(), call](const Stream& launching) {
      return self->replay_hook(*call, launching);
    });
  }
  return task;
}

// Logs and watches one replay of a captured call, and orders it with the communicator's other
// calls.
ReplayCallbacks DeviceChannel::replay_hook(const DeviceCall& captured, const Stream& launching) {
  const Lock lock(*this);
  host_->status.check();
  captured.communicator().queue.last().wait_on(launching);
  const auto call = captured.for_replay();
  call->log();
  return {call->verifier(), [self = shared_from_this(), call](const Task& replay) {
            const Lock later(*self);
            call->communicator().queue.submit({.after = {replay}}, {});
            call->start_watchdog(replay);
          }};
}

}  // namespace headrace
