#include "comm/table/table_communicator.h"

#include <chrono>
#include <future>
#include <tuple>
#include <utility>

#include "base/errors.h"
#include "base/process.h"
#include "comm/common/async_destroy.h"

namespace headrace {

void check_call(const hr_collectives& table, Device device, hr_status status) {
  if (status == HR_OK) return;
  fail(status == HR_OUT_OF_MEMORY ? Kind::memory : Kind::device, device.name(), ": ",
       table.last_error());
}

std::shared_ptr<TableCommunicator> TableCommunicator::open(const hr_collectives& table,
                                                           Device device,
                                                           const std::string& unique_id, int rank,
                                                           int size, CallContext& context) {
  constexpr std::chrono::milliseconds check_interval{10};
  auto self = std::make_shared<TableCommunicator>(table, device, rank, size);
  const auto outcome = std::make_shared<std::promise<std::exception_ptr>>();
  auto opened = outcome->get_future();
  // The library's `open` cannot be interrupted, so it runs on its own thread. If the wait below
  // ends early, that thread becomes the last owner of the communicator.
  start_thread("hr-connect", [self, unique_id, outcome] {
    outcome->set_value(attempt([&] {
      hr_communicator handle = nullptr;
      check_call(self->table, self->device,
                 self->table.open(self->device.index(), unique_id.data(), self->rank, self->size,
                                  &handle));
      const std::scoped_lock lock(self->held_->mutex);
      self->held_->handle = handle;
      self->held_->is_open = true;
    }));
  }).detach();

  try {
    const auto start = std::chrono::steady_clock::now();
    while (opened.wait_for(check_interval) != std::future_status::ready) {
      context.keep_waiting(std::chrono::steady_clock::now() - start);
    }
    if (const auto failure = opened.get()) std::rethrow_exception(failure);
    drain_destructions_at_exit();
  } catch (...) {
    self->mark_aborted(std::current_exception());
    throw;
  }
  return self;
}

void TableCommunicator::keep(Tensor tensor) const {
  const std::scoped_lock lock(held_->mutex);
  held_->kept.push_back(std::move(tensor));
}

void TableCommunicator::check() const {
  // If another thread holds the lock, its call will find the same failure.
  const std::unique_lock lock(held_->mutex, std::try_to_lock);
  throw_if_aborted();
  if (lock && table.check != nullptr) {
    check_call(table, device, table.check(device.index(), held_->handle));
  }
}

void TableCommunicator::abort(const std::exception_ptr& cause) noexcept {
  mark_aborted(cause);
  release();
}

void TableCommunicator::mark_aborted(const std::exception_ptr& cause) noexcept {
  cause_ = cause;
  aborted_ = true;
}

void TableCommunicator::throw_if_aborted() const {
  if (aborted_) std::rethrow_exception(cause_);
}

void TableCommunicator::release() const noexcept {
  destroy_in_background([held = held_, close = aborted_ ? nullptr : table.close,
                         abort = table.abort, index = device.index()] {
    const std::scoped_lock lock(held->mutex);
    if (!std::exchange(held->is_open, false)) return;
    if (close != nullptr && close(index, held->handle) == HR_OK) return held->kept.clear();
    std::ignore = abort(index, held->handle);  // No caller is left to report a failure to.
  });
}

}  // namespace headrace
