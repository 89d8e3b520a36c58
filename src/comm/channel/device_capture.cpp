// A device channel's calls within a graph.
#include <utility>

#include "base/errors.h"
#include "comm/channel/device_channel.h"
#include "runtime/stream_capture.h"

namespace headrace {

Task DeviceChannel::capture(const Stream& stream, const Request& request,
                            const CallOptions& options) {
  std::shared_ptr<DeviceLink> link = request.is_message() ? nullptr : collectives_;
  const auto route = messages_.find({request.operation, request.peer});
  if (route != messages_.end()) link = route->second;

  const auto refuse = [&](const char* why) {
    fail(Kind::invalid, "a graph cannot capture this ", name_of(request.operation), ": ", why);
  };
  if (options.blocking) refuse("it makes the host wait; leave out `blocking`");
  if (!link) refuse("the ranks have yet to connect; make the same call once before the capture");
  link->line.last().settle();  // so that one thread at a time is in the library
  link->opened.wait();
  if (!link->engine->traits().can_be_captured) refuse("its library has no graphs");
  if (request.is_reduction() && !link->engine->reduces(request.dtype(), request.reduction)) {
    refuse("that reduction is made on the host; use another, or make it outside the graph");
  }

  const auto cargo =
      std::make_shared<Cargo>(request, host_->health.members.rank, *link, stream, true);
  const auto call = std::make_shared<DeviceCall>(host_, link, request, options.timeout);
  Op op = request.declaration();
  op.enqueue = [&](hr_stream) { call->enqueue(cargo); };
  op.holds = std::make_shared<decltype(std::pair(cargo, link))>(cargo, link);
  Task task = record(stream, op);
  if (const OperationScope* scope = OperationScope::current();
      scope != nullptr && scope->replay_hooks != nullptr) {
    scope->replay_hooks->emplace_back([self = shared_from_this(), call](const Stream& launching) {
      return self->replay_hook(*call, launching);
    });
  }
  return task;
}

// Each replay is announced and watched as the call itself would be, and takes its place in line.
ReplayCallbacks DeviceChannel::replay_hook(const DeviceCall& captured, const Stream& launching) {
  const Turn turn(*this);
  host_->health.check();
  captured.link().line.last().wait_on(launching);
  const auto call = captured.again();
  call->announce();
  return {call->verifier(), [self = shared_from_this(), call](const Task& replay) {
            const Turn later(*self);
            call->link().line.submit({.after = {replay}}, {});
            call->post_watch(replay);
          }};
}

}  // namespace headrace
