#include <atomic>
#include <utility>

#include "bindings.h"

namespace headrace::python {
namespace {

// Released references wait on a lock-free stack, so that a forked child cannot inherit a held lock.
std::atomic<PyObjectRef*> waiting = nullptr;
std::atomic<bool> drop_scheduled = false;
std::atomic<bool> exiting = false;

// Asks the main thread to drop the released references, so that memory is freed even if the program
// never calls the library again.
void schedule_drop() {
  if (exiting || drop_scheduled.exchange(true)) return;
  const auto drop = [](void*) {
    drop_scheduled = false;
    PyObjectRef::drop_released();
    return 0;
  };
  // If scheduling fails, the library's next call drops them.
  if (Py_AddPendingCall(drop, nullptr) != 0) drop_scheduled = false;
}

}  // namespace

std::shared_ptr<PyObjectRef> PyObjectRef::of(nb::object object) {
  const auto enqueue = [](PyObjectRef* hold) {
    hold->next_ = waiting;
    while (!waiting.compare_exchange_weak(hold->next_, hold)) {
    }
    schedule_drop();
  };
  std::shared_ptr<PyObjectRef> hold(new PyObjectRef, enqueue);
  hold->object_ = std::move(object);
  return hold;
}

void PyObjectRef::stop_scheduling() { exiting = true; }

void PyObjectRef::drop_released() {
  if (waiting.load(std::memory_order_acquire) == nullptr) return;
  for (PyObjectRef* next = waiting.exchange(nullptr); next != nullptr;) {
    const std::unique_ptr<PyObjectRef> hold(next);
    next = hold->next_;
  }
}

}  // namespace headrace::python
