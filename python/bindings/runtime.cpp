#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>

#include <cstdint>
#include <string_view>

#include "base/errors.h"
#include "bindings.h"
#include "checkpoint/signals/exit_check.h"
#include "runtime/builtin_backends.h"
#include "runtime/operation_scope.h"
#include "runtime/stream_capture.h"
#include "tensors/torch_storage.h"

namespace headrace::python {
namespace {

bool release_objects_if(bool ended, const PyTask& self) {
  // Within an operation, the race check may be keeping the memory from being reused.
  const bool may_drop = ended && OperationScope::current() == nullptr;
  if (const auto hold = may_drop ? self.hold.lock() : nullptr) hold->drop_now();
  PyObjectRef::drop_released();
  return ended;
}

// Throws if a destination's storage moved while the task was pending, which leaves the result in
// the old memory.
void check_destination(const PyTask& self) {
  if (std::ranges::none_of(self.written, &StorageHolds::has_moved)) return;
  fail(Kind::invalid,
       "a destination was resized or moved to shared memory while its task was pending, so it may "
       "not hold the result; wait for the task first");
}

// Releases the task's holds on device storages. A framework reuses device memory in the order of
// its current stream. Once that stream is ordered after the task, a resize may free the memory at
// once, which FSDP relies on.
void release_device_memory(const PyTask& self) {
  for (const auto& holds : self.written) holds->release(true);
  for (const auto& holds : self.read) holds->release(true);
  check_destination(self);
}

void order_after(PyTask& self, const Stream& stream) {
  PyObjectRef::drop_released();
  {
    const nb::gil_scoped_release released;
    self.task.wait_on(stream);
  }
  self.note_ordered(stream);
}

void bind_task(nb::module_& module) {
  nb::class_<PyTask>(module, "Task")
      .def(nb::init<>())
      .def("done",
           [](const PyTask& self) {
             const auto done = [&] {
               const nb::gil_scoped_release released;
               return self.task.done();
             };
             return release_objects_if(done(), self);
           })
      .def("wait",
           [](PyTask& self, double seconds) {
             const auto wait_for = [&](auto timeout) { return self.task.wait_for(timeout); };
             const bool ended = !self.task.state() || wait_interruptibly(wait_for, seconds);
             if (!release_objects_if(ended, self)) return false;
             check_destination(self);
             self.written.clear();
             return true;
           })
      .def("release_device_memory", &release_device_memory)
      .def("release_tensors", &PyTask::release_tensors)
      .def(
          "settle", [](const PyTask& self) { self.task.settle(); }, WithoutGil())
      .def("settle_interruptibly",
           [](const PyTask& self) {
             wait_interruptibly([&](auto timeout) { return self.task.settle_for(timeout); });
           })
      .def("wait_on", &order_after)
      .def("wait_on_current", [](PyTask& self, const nb::list& streams) {
        for (const nb::handle stream : streams) order_after(self, nb::cast<const Stream&>(stream));
        release_device_memory(self);
      });
}

}  // namespace

void PyTask::note_ordered(const Stream& stream) {
  if (std::erase(unordered_callers, stream) > 0 && unordered_callers.empty()) release_tensors();
}

void PyTask::release_tensors() const { release_objects_if(can_release_early, *this); }

void bind_runtime(nb::module_& module) {
  nb::class_<Device>(module, "Device")
      .def(nb::init<std::string_view>(), WithoutGil())
      .def_prop_ro("name", &Device::name)
      .def_prop_ro("is_host", &Device::is_host);

  module.def("is_built_in", [](std::string_view name) {
    return std::ranges::any_of(builtin_backends, [&](auto* table) { return table->name == name; });
  });
  module.def("load_plugin", [](const nb::bytes& path) { load_plugin(path.c_str()); });
  module.def("available_backends", [] {
    nb::list all;
    for (const auto& [name, count, why_not] : available_backends()) {
      all.append(
          nb::make_tuple(name, count, nb::steal(PyUnicode_DecodeFSDefault(why_not.c_str()))));
    }
    return all;
  });

  nb::class_<Stream>(module, "Stream")
      .def(nb::init<Device, int, std::string_view>(), nb::arg(), nb::arg(),
           nb::arg("name") = "stream", WithoutGil())
      .def_static("borrow",
                  [](Device device, std::uintptr_t handle) {
                    return Stream::borrow(device, reinterpret_cast<hr_stream>(handle));
                  })
      .def_prop_ro("device", &Stream::device)
      .def(
          "is_capturing", [](const Stream& self) { return is_capturing(*self.state()); },
          WithoutGil())
      .def_prop_ro(
          "handle",
          [](const Stream& self) { return reinterpret_cast<std::uintptr_t>(self.handle()); })
      .def("mark", [](const Stream& self) { return PyTask{submit(self, {})}; }, WithoutGil());

  bind_task(module);
  module.def(
      "drain_at_exit",
      [] {
        PyObjectRef::stop_scheduling();
        ExitHook::run_all();
        drain();
      },
      WithoutGil());
  module.def("drop_released", &PyObjectRef::drop_released);
}

}  // namespace headrace::python
