#pragma once

#include <nanobind/nanobind.h>

#include <algorithm>
#include <chrono>
#include <cmath>
#include <memory>
#include <string_view>
#include <vector>

#include "headrace/headrace.h"

namespace headrace::python {

namespace nb = nanobind;

using WithoutGil = nb::call_guard<nb::gil_scoped_release>;

void bind_errors(nb::module_& module);
void bind_runtime(nb::module_& module);
void bind_trace(nb::module_& module);
void bind_views(nb::module_& module);
void bind_dlpack(nb::module_& module);
void bind_torch_storage(nb::module_& module);
void bind_transfer(nb::module_& module);
void bind_program(nb::module_& module);
void bind_group(nb::module_& module);
void bind_ranks(nb::module_& module);
void bind_reducer(nb::module_& module);
void bind_sharding(nb::module_& module);
void bind_sharded_copy(nb::module_& module);
void bind_checkpoint(nb::module_& module);
void bind_inspection(nb::module_& module);
void bind_directory(nb::module_& module);
void bind_checkpointer(nb::module_& module);
void bind_signals(nb::module_& module);

// Throws one of our Python errors as the C++ error that it stands for, and any other as it is.
[[noreturn]] void rethrow_as_native(nb::python_error& error);

// Keeps a Python object alive for C++. Its last owner may be a worker, which has no GIL, so the
// reference then waits in a queue for `drop_released`.
class PyObjectRef {
 public:
  static std::shared_ptr<PyObjectRef> of(nb::object object);
  // Call before the interpreter shuts down, and then let pending tasks end.
  static void stop_scheduling();
  // These need the GIL.
  static void drop_released();
  void drop_now() { object_.reset(); }
  [[nodiscard]] const nb::object& object() const noexcept { return object_; }

 private:
  nb::object object_;
  PyObjectRef* next_ = nullptr;
};

class StorageHolds;
class StorageGuards;
using HeldStorages = std::vector<std::shared_ptr<StorageHolds>>;

// A list of a framework's tensors as C++ sees them.
struct Views {
  std::vector<Tensor> tensors;
  nb::list owners;
  HeldStorages storages;                  // `owners` release these
  std::shared_ptr<StorageGuards> guards;  // these must end before `owners` go
  // Whether a framework says that one is pinned, for a back end that cannot tell.
  bool known_pinned = false;

  // Makes `hold` the owner of every tensor, together with the guards, and leaves none here.
  std::vector<Tensor> take(const std::shared_ptr<PyObjectRef>& hold);
};

// Throws if there is none of that name.
DType parse_dtype(std::string_view name);

struct PyTask {
  Task task;
  // A device may be seen to have finished before our thread lets go of the memory.
  std::weak_ptr<PyObjectRef> hold{};
  HeldStorages written{};
  HeldStorages read{};
  // For a group's call on a device: the streams that were current at the call, and have yet to be
  // ordered after it. A framework reuses memory in their order, so then the tensors can go.
  std::vector<Stream> unordered_callers{};
  bool can_release_early = false;

  // These need the GIL. The first notes that `stream` follows the task.
  void note_ordered(const Stream& stream);
  // Lets go of the tensors before the device has finished, if `can_release_early`.
  void release_tensors() const;
};

// Repeats a timed wait without the GIL, and lets signal handlers run in between, so Ctrl-C works.
template <typename WaitFor>
bool wait_interruptibly(const WaitFor& wait_for, double seconds = HUGE_VAL) {
  using Seconds = std::chrono::duration<double>;
  constexpr double slice = 0.05;
  const auto start = std::chrono::steady_clock::now();
  for (;;) {
    const double left = seconds - Seconds(std::chrono::steady_clock::now() - start).count();
    bool finished = false;
    {
      const nb::gil_scoped_release released;
      finished =
          wait_for(duration_cast<std::chrono::nanoseconds>(Seconds(std::clamp(left, 0.0, slice))));
    }
    PyObjectRef::drop_released();
    if (finished || left <= slice) return finished;
    if (PyErr_CheckSignals() != 0) throw nb::python_error();
  }
}

}  // namespace headrace::python
