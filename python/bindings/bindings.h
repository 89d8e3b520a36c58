// Declarations that the source files of the Python extension module share.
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
void bind_state(nb::module_& module);
void bind_checkpoint(nb::module_& module);
void bind_checkpoint_source(nb::module_& module);
void bind_foreign(nb::module_& module);
void bind_object_client(nb::module_& module);
void bind_paths(nb::module_& module);
void bind_directory(nb::module_& module);
void bind_checkpointer(nb::module_& module);
void bind_signals(nb::module_& module);
void bind_audit_hook(nb::module_& module);

// Rethrows a DamageError or MismatchError as the matching C++ error, and any other Python error
// unchanged.
[[noreturn]] void rethrow_as_native(nb::python_error& error);

// Returns a pathlib.Path, or for a URL the subclass that keeps both of its slashes.
nb::object to_python(const std::filesystem::path& path);

// Keeps a Python object alive for C++. The last owner may be a worker thread without the GIL, so a
// released reference is queued until `drop_released` runs.
class PyObjectRef {
 public:
  static std::shared_ptr<PyObjectRef> of(nb::object object);
  // Stops asking the interpreter to call `drop_released`. Call it before the interpreter shuts
  // down, and then let pending tasks end.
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

// Holds C++ views of a framework's tensors, and the Python objects that own their memory.
struct Views {
  std::vector<Tensor> tensors;
  nb::list owners;
  HeldStorages storages;  // Releasing `owners` releases these.
  // The guards must end before `owners` are released.
  std::shared_ptr<StorageGuards> guards;
  // This is set if the framework says that a tensor is pinned, for a back end that cannot tell.
  bool known_pinned = false;

  // Moves the tensors out, and makes `hold` and the guards their owner.
  std::vector<Tensor> take(const std::shared_ptr<PyObjectRef>& hold);
};

// Returns the dtype of that name, and throws if there is none.
DType parse_dtype(std::string_view name);

struct PyTask {
  Task task;
  // A wait releases this itself, since it may see the device finish before the watcher thread does.
  std::weak_ptr<PyObjectRef> hold{};
  HeldStorages written{};
  HeldStorages read{};
  // For a group's call on a device, these are the streams that were current at the call and have
  // not been ordered after it yet. A framework reuses memory in stream order, so the tensors can be
  // released once this list is empty.
  std::vector<Stream> unordered_callers{};
  bool can_release_early = false;

  // Records that `stream` has been ordered after the task. The caller holds the GIL.
  void note_ordered(const Stream& stream);
  // Releases the tensors before the device has finished, if `can_release_early` is set. The caller
  // holds the GIL.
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
