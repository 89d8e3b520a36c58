#include "headrace/stream.h"

#include <atomic>
#include <cstdint>
#include <map>
#include <mutex>
#include <tuple>

#include "base/errors.h"
#include "base/process.h"
#include "headrace/op.h"
#include "runtime/operation_scope.h"
#include "runtime/task_state.h"

namespace headrace {
namespace {

StreamPtr make_state(Device device, hr_stream handle, bool borrowed, std::string_view name) {
  static std::atomic<std::uint64_t> made = 0;
  // A forked child cannot join its parent's threads, so it lets the stream leak.
  return {new StreamState(device, handle, borrowed, text(device.name(), " ", name, " ", ++made)),
          [](const StreamState* state) {
            if (!state->owner_process.inherited()) delete state;
          }};
}

// Keeps one state for each framework stream, so that all its handles share one order and one
// watcher thread.
struct Borrowed {
  std::mutex mutex;
  std::map<std::tuple<const hr_backend*, int, hr_stream>, StreamPtr> streams;
};

}  // namespace

StreamState::~StreamState() {
  // The stream is idle, since tasks keep their stream alive. An error here would only repeat a
  // device's fault.
  if (!borrowed) std::ignore = device.backend().stream_destroy(device.index(), handle);
}

Stream::Stream(Device device, int priority, std::string_view name) {
  hr_stream handle = nullptr;
  device.check(device.backend().stream_create(device.index(), priority, &handle));
  state_ = make_state(device, handle, false, name);
}

Stream Stream::borrow(Device device, hr_stream handle) {
  if (device.is_host())
    fail(Kind::invalid, "the host has no streams to borrow; create a Stream instead");
  auto& borrowed = per_process<Borrowed>();
  const std::scoped_lock lock(borrowed.mutex);
  StreamPtr& state = borrowed.streams[{&device.backend(), device.index(), handle}];
  if (!state) state = make_state(device, handle, true, "borrowed");
  return Stream(state);
}

Stream Stream::here() { return Stream(make_state({}, nullptr, true, "caller")); }

Device Stream::device() const noexcept { return state_->device; }

hr_stream Stream::handle() const noexcept { return state_->handle; }

const std::string& Stream::name() const noexcept { return state_->name; }

void Stream::synchronize() const {
  if (const OperationScope* scope = OperationScope::current();
      scope != nullptr && scope->is_captured) {
    fail(Kind::invalid, "the operation makes the host wait for a stream; do that after the replay");
  }
  submit(*this, {}).wait();
}

}  // namespace headrace
