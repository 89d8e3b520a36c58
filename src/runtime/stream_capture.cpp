#include "runtime/stream_capture.h"

#include <cstdint>
#include <tuple>
#include <utility>

#include "base/errors.h"
#include "runtime/operation_scope.h"
#include "runtime/task_state.h"

namespace headrace {
namespace {

// Destroys objects on its own thread, because a driver's callback may not free device resources.
struct DeferredDeleter {
  Worker worker{"hr-release"};
};

struct Retained {
  Worker& deleter;
  std::shared_ptr<const void> object;
};

}  // namespace

bool is_capturing(const StreamState& stream) {
  const auto ask = stream.device.backend().is_capturing;
  std::int32_t capturing = 0;
  if (ask != nullptr) stream.device.check(ask(stream.device.index(), stream.handle, &capturing));
  return capturing != 0;
}

std::optional<Stream> capturing_stream(Device device, const std::optional<Stream>& named,
                                       std::span<const Stream> callers) {
  if (device.backend().is_capturing == nullptr) return std::nullopt;
  // The caller's stream is preferred, since a side stream would have to be joined back into the
  // capture.
  for (const Stream& stream : callers) {
    if (stream.device() == device && is_capturing(*stream.state())) return stream;
  }
  const OperationScope* scope = OperationScope::current();
  if (scope != nullptr && scope->is_captured && scope->stream->device() == device) {
    return *scope->stream;
  }
  return named && is_capturing(*named->state()) ? named : std::nullopt;
}

Task record(const Stream& stream, const Op& op) {
  if (OperationScope* scope = OperationScope::current()) scope->touch(op);
  for (const Task& earlier : op.after) earlier.wait_on(stream);
  if (op.holds) retain_in_graph(stream, op.holds);
  if (op.enqueue) op.enqueue(stream.handle());

  auto task = std::make_shared<TaskState>();
  task->device = stream.device();
  task->phase = TaskState::Phase::ended;
  task->captured_at = std::make_unique<Event>(stream.device(), stream.handle());
  return Task(std::move(task));
}

void retain_in_graph(const Stream& stream, std::shared_ptr<const void> object) {
  auto retained =
      std::make_unique<Retained>(per_process<DeferredDeleter>().worker, std::move(object));
  const auto release = [](void* argument) {
    auto* released = static_cast<Retained*>(argument);
    // If posting the job fails, the object leaks.
    std::ignore = attempt([&] { released->deleter.post([released] { delete released; }); });
  };
  const Device device = stream.device();
  device.check(
      device.backend().capture_retain(device.index(), stream.handle(), release, retained.get()));
  std::ignore = retained.release();  // The graph owns it now.
}

}  // namespace headrace
