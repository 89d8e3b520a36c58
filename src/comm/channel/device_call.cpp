#include "comm/channel/device_call.h"

#include <utility>
#include <vector>

#include "base/errors.h"
#include "base/process.h"
#include "headrace/memory.h"
#include "transfer/batched_copy.h"
#include "transfer/bounce_copy.h"

namespace headrace {

CallBuffers::CallBuffers(const Request& given, int rank, DeviceCommunicator& communicator,
                         Stream on, bool is_captured)
    : request(given), packed(*request, rank, false), stream(std::move(on)) {
  Call& call = packed.call;
  // An empty message is sent as one filler byte. The first message makes the connection, and its
  // caller waits for that. If an empty first message were skipped, ranks that each send to the next
  // would all block in their second message.
  const bool needs_filler = given.is_message() && call.in.bytes + call.out.bytes == 0;
  const std::size_t bytes = needs_filler ? 1 : packed.scratch_bytes();
  scratch = is_captured ? empty(DType::u8, {static_cast<std::int64_t>(bytes)}, given.device())
                        : communicator.scratch_of(bytes);
  auto* spare = static_cast<std::byte*>(scratch.data);
  if (packed.scratch_bytes() > 0) packed.use(spare);
  if (!given.is_message()) return;

  const bool sends = given.operation == Operation::send;
  call.peer = sends ? 1 : 0;
  filler = {spare, 1};
  if (needs_filler) (sends ? call.in : call.out) = {{&filler, 1}, filler.bytes};
}

bool CallBuffers::blocks() const {
  const Device device = stream.device();
  return device.copy_blocks() || has_many_short_runs(device, packed.packing) ||
         has_many_short_runs(device, packed.unpacking);
}

DeviceCall::DeviceCall(std::shared_ptr<HostChannel> host,
                       std::shared_ptr<DeviceCommunicator> communicator,
                       std::shared_ptr<const LoggedCall> logged)
    : host_(std::move(host)), communicator_(std::move(communicator)), logged_(std::move(logged)) {}

std::shared_ptr<DeviceCall> DeviceCall::for_replay() const {
  return std::make_shared<DeviceCall>(host_, communicator_, logged_);
}

void DeviceCall::log() {
  number_ = logged_->request->is_message() ? communicator_->log->add(logged_, communicator_->opened)
                                           : host_->log_collective(logged_);
  communicator_->watchdog->start();
}

void DeviceCall::check_sequence(std::uint64_t number) const {
  GroupStatus& status = host_->status;
  status.check();
  if (communicator_->enqueued++ == number) return;
  std::rethrow_exception(
      status.fail_this_rank("left out a call, after a failure of the work before it"));
}

void DeviceCall::enqueue(const std::shared_ptr<CallBuffers>& buffers) const {
  const Stream& stream = buffers->stream;
  const auto copy = [&](const std::vector<hr_box>& boxes) {
    if (boxes.empty()) return;
    batch_op(stream.device(), HR_WITHIN_DEVICE, boxes).enqueue(stream.handle());
  };
  host_->status.or_fail([&] {
    copy(buffers->packed.packing);
    run(buffers);
    copy(buffers->packed.unpacking);
  });
}

// Passes the call to the engine. The engine may wait here to connect to other ranks, before the
// watchdog has started on the call.
void DeviceCall::run(const std::shared_ptr<CallBuffers>& buffers) const {
  Call call = buffers->packed.call;
  if (call.in.shares.empty() && call.in.bytes + call.out.bytes == 0) return;
  DeviceWait wait(*host_, *logged_->request, logged_->timeout,
                  [this] { return communicator_->log->is_compared(number_); });
  call.context = &wait;
  call.stream = buffers->stream.handle();
  try {
    communicator_->engine->run(call);
  } catch (...) {
    abandon(buffers);
    throw;
  }
}

std::function<void()> DeviceCall::verifier() {
  return [self = shared_from_this()] { self->host_->status.or_fail([&] { self->verify(); }); };
}

// Throws if the result of a finished call cannot be trusted. An aborted kernel appears to succeed,
// and may have sent garbage to other ranks' kernels. Its rank reports the failure on the host
// channel first, so in shared memory that is checked here.
//
// Across machines, a call that has finished does not wait to be compared, unless the library has
// failed: the comparison may then name a rank, which the library's error does not.
void DeviceCall::verify() const {
  CallLog& log = *communicator_->log;
  if (log.is_eager || attempt([this] { communicator_->engine->check(); }))
    log.compare_through(number_);
  log.is_eager ? host_->check() : host_->status.check();
  communicator_->engine->check();
}

void DeviceCall::start_watchdog(const Task& task) {
  communicator_->watchdog->follow(shared_from_this(), task);
}

void DeviceCall::check_progress() {
  if (!communicator_->log->is_compared(number_)) return;
  communicator_->opened.wait();
  const auto now = std::chrono::steady_clock::now();
  if (!wait_) {
    wait_ = std::make_unique<DeviceWait>(*host_, *logged_->request, logged_->timeout);
    wait_start_ = now;
    return;
  }
  communicator_->engine->check();
  wait_->keep_waiting(now - wait_start_, {});
}

}  // namespace headrace
