#include "comm/channel/device_call.h"

#include <utility>
#include <vector>

#include "base/errors.h"
#include "base/process.h"
#include "comm/channel/device_wait.h"
#include "headrace/memory.h"
#include "runtime/task_state.h"
#include "transfer/batched_copy.h"
#include "transfer/bounce_copy.h"

namespace headrace {

Cargo::Cargo(const Request& given, int rank, DeviceLink& link, Stream on, bool is_captured)
    : request(given), arranged(*request, rank, false), stream(std::move(on)) {
  Call& call = arranged.call;
  // The first message makes the connection, for which its caller waits. If that one were skipped
  // for being empty, ranks that each send to the next would all wait in their second.
  const bool needs_filler = given.is_message() && call.in.bytes + call.out.bytes == 0;
  const std::size_t bytes = needs_filler ? 1 : arranged.scratch_bytes();
  scratch = is_captured ? empty(DType::u8, {static_cast<std::int64_t>(bytes)}, given.device())
                        : link.scratch_of(bytes);
  auto* spare = static_cast<std::byte*>(scratch.data);
  if (arranged.scratch_bytes() > 0) arranged.use(spare);
  if (!given.is_message()) return;

  const bool sends = given.operation == Operation::send;
  call.peer = sends ? 1 : 0;
  filler = {spare, 1};
  if (needs_filler) (sends ? call.in : call.out) = {{&filler, 1}, filler.bytes};
}

bool Cargo::blocks() const {
  const Device device = stream.device();
  return device.copy_blocks() || has_many_short_runs(device, arranged.packing) ||
         has_many_short_runs(device, arranged.unpacking);
}

DeviceCall::DeviceCall(std::shared_ptr<HostChannel> host, std::shared_ptr<DeviceLink> link,
                       const Request& request, std::optional<std::chrono::nanoseconds> timeout)
    : host_(std::move(host)),
      link_(std::move(link)),
      outline_(request, KeptRequest::Keep::shapes),
      timeout_(timeout) {}

std::shared_ptr<DeviceCall> DeviceCall::again() const {
  return std::make_shared<DeviceCall>(host_, link_, *outline_, timeout_);
}

void DeviceCall::announce() { announced_ = host_->announce(*outline_, {.timeout = timeout_}); }

void DeviceCall::take_turn(std::uint64_t number) const {
  Health& health = host_->health;
  health.check();
  if (link_->enqueued++ == number) return;
  std::rethrow_exception(health.give_up("left out a call, after a failure of the work before it"));
}

void DeviceCall::enqueue(const std::shared_ptr<Cargo>& cargo) const {
  const Stream& stream = cargo->stream;
  const auto copy = [&](const std::vector<hr_box>& boxes) {
    if (boxes.empty()) return;
    batch_op(stream.device(), HR_WITHIN_DEVICE, boxes).enqueue(stream.handle());
  };
  host_->health.or_fail([&] {
    copy(cargo->arranged.packing);
    run(cargo);
    copy(cargo->arranged.unpacking);
  });
}

// The engine may wait for other ranks here, to connect to them, before the watchdog has the call.
void DeviceCall::run(const std::shared_ptr<Cargo>& cargo) const {
  Call call = cargo->arranged.call;
  if (call.in.shares.empty() && call.in.bytes + call.out.bytes == 0) return;
  Vigilance vigilance(*host_, *outline_, timeout_, announced_);
  call.caller = &vigilance;
  call.stream = cargo->stream.handle();
  try {
    link_->engine->run(call);
  } catch (...) {
    abandon(cargo);
    throw;
  }
}

std::function<void()> DeviceCall::verifier() {
  return [self = shared_from_this()] { self->host_->health.or_fail([&] { self->verify(); }); };
}

// An aborted kernel ends as if all were well, and may have fed rubbish to those of other ranks. Its
// rank tells the host channel first.
void DeviceCall::verify() const {
  announced_.wait();
  host_->check();
  link_->engine->check();
}

void DeviceCall::post_watch(const Task& task) {
  const auto follow = [self = shared_from_this(), task] {
    if (const auto failure = attempt([&] { self->watch(task); })) self->host_->health.fail(failure);
  };
  link_->watched = submit(link_->watchdog, {.run = follow});
}

void DeviceCall::watch(const Task& task) const {
  using Clock = std::chrono::steady_clock;
  constexpr std::chrono::milliseconds interval{20};
  announced_.wait();
  link_->opened.wait();
  Vigilance vigilance(*host_, *outline_, timeout_);
  for (const auto start = Clock::now(); !task.settle_for(interval);) {
    link_->engine->check();
    vigilance.keep_waiting(Clock::now() - start, {});
  }
  if (const auto& failure = task.state()->failure) std::rethrow_exception(failure);
}

}  // namespace headrace
