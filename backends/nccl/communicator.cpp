#include "nccl/communicator.h"

#include <chrono>
#include <thread>
#include <tuple>
#include <utility>

#include "base/errors.h"
#include "gpu/graphs.h"
#include "nccl/calls.h"
#include "nccl/library.h"
#include "nccl/on_device.h"

namespace headrace::nccl {
namespace {

using Clock = std::chrono::steady_clock;
using std::chrono::nanoseconds;

// A wait yields for `poll_time`, and then sleeps. A launch takes tens of microseconds on NCCL's own
// thread, and a connection takes far longer.
constexpr std::chrono::microseconds poll_time{500};
constexpr std::chrono::microseconds sleep_time{250};
constexpr std::chrono::milliseconds check_interval{10};
constexpr std::chrono::seconds longest_finalization{5};

}  // namespace

template <typename KeepWaiting>
void Communicator::await(const KeepWaiting& keep_waiting) const {
  const auto start = Clock::now();
  for (nanoseconds asked{}; is_in_progress();) {
    throw_if_interrupted();
    const nanoseconds waited = Clock::now() - start;
    if (waited - asked >= check_interval) keep_waiting(asked = waited);
    waited < poll_time ? std::this_thread::yield() : std::this_thread::sleep_for(sleep_time);
  }
}

void Communicator::join(const UniqueId& id, int rank, int size, CallContext& context) {
  const std::scoped_lock lock(mutex_);
  Config config{.blocking = 0};
  on_device(device_, [&] { nccl_.CommInitRankConfig(&handle_, size, id, rank, &config); });
  await([&](nanoseconds waited) { context.keep_waiting(waited); });
}

void Communicator::run(const Call& call, const std::shared_ptr<void>& owner) {
  const std::scoped_lock lock(mutex_);
  throw_if_interrupted();
  on_device(device_, [&] {
    const gpu::Context& gpu_context = flavor_of(device_).context_of(device_.index());
    if (is_capturing(gpu_context, call.stream)) keep_with_capture(gpu_context, call.stream, owner);
    issue(nccl_, call, handle_);
  });
  // NCCL's own thread puts the call on the stream, so a capture contains it only after this wait.
  await([&](nanoseconds waited) { call.context->keep_waiting(waited); });
}

void Communicator::check() {
  // If another thread holds the lock, its call will find the same failure.
  const std::unique_lock lock(mutex_, std::try_to_lock);
  throw_if_interrupted();
  if (lock) std::ignore = is_in_progress();
}

void Communicator::interrupt(const std::exception_ptr& cause) noexcept {
  cause_ = cause;
  interrupted_.store(true, std::memory_order_release);
}

void Communicator::release() noexcept {
  const std::scoped_lock lock(mutex_);
  const auto abort = [this] {
    if (handle_ != nullptr) nccl_.CommAbort(std::exchange(handle_, nullptr));
  };
  // Failures are ignored, because no caller is left to report them to. The last attempt covers a
  // device context that cannot be entered.
  if (!interrupted_) attempt([this] { on_device(device_, [this] { finalize_and_destroy(); }); });
  attempt([&] { on_device(device_, abort); });
  attempt(abort);
}

// Closes the communicator in an orderly way. An abort could drop data that this rank has sent and
// another has not yet received.
void Communicator::finalize_and_destroy() {
  nccl_.CommFinalize(handle_);
  await([](nanoseconds waited) {
    if (waited > longest_finalization) fail(Kind::device, "ncclCommFinalize timed out");
  });
  nccl_.CommDestroy(std::exchange(handle_, nullptr));
}

bool Communicator::is_in_progress() const {
  Result state = result::success;
  nccl_.CommGetAsyncError(handle_, &state);
  nccl_.errors.check(nccl_.background.c_str(), state);
  return state == result::in_progress;
}

void Communicator::throw_if_interrupted() const {
  if (interrupted_.load(std::memory_order_acquire)) std::rethrow_exception(cause_);
}

}  // namespace headrace::nccl
