#include "offload.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/vector.h>

#include <array>
#include <utility>

#include "../ordering.h"
#include "../tensors/operands.h"
#include "offload/activation_schedule.h"
#include "offload/host_buffer.h"
#include "offload/link_rate.h"
#include "offload/state_plan.h"
#include "transfer/copy_request.h"

namespace headrace::python {
namespace {

// Queues a copy between the current stream's tensors and host buffers. A framework reuses device
// memory in stream order, so the task lets go of the device's end as soon as that stream has been
// ordered after it, however far the host has run ahead.
PyTask copy_in_stream_order(nb::handle on_device, nb::handle on_host, bool to_host) {
  PyObjectRef::drop_released();
  const Operands device_end(on_device, to_host ? Use::read : Use::untracked_write);
  const Operands host_end(on_host, to_host ? Use::untracked_write : Use::read);
  const auto request = to_host ? CopyRequest::copy(host_end.tensors(), device_end.tensors())
                               : CopyRequest::copy(device_end.tensors(), host_end.tensors());
  if (request.dst.empty()) return {};
  const Device device = request.device();
  const Order order =
      order_for(nb::none(), device.is_host() ? std::nullopt : std::optional(device));

  Views device_views;
  Views host_views;
  device_end.hold(device_views);
  host_end.hold(host_views);
  using Holds = std::array<std::shared_ptr<PyObjectRef>, 2>;
  const auto holds = std::make_shared<Holds>(
      Holds{PyObjectRef::of(device_views.owners), PyObjectRef::of(host_views.owners)});
  PyTask task{.task = {},
              .hold = holds->front(),
              .unordered_callers = order.follows,
              .can_release_early = true};
  const nb::gil_scoped_release released;
  task.task = request.queue_tracked(device, order, holds);
  return task;
}

int export_host_buffer(PyObject* self, Py_buffer* view, int flags) {
  const HostBuffer& buffer = *nb::inst_ptr<HostBuffer>(self);
  return PyBuffer_FillInfo(view, self, buffer.data(), static_cast<Py_ssize_t>(buffer.bytes()), 0,
                           flags);
}

void bind_host_buffers(nb::module_& module) {
  static const std::array<PyType_Slot, 2> slots{
      {{Py_bf_getbuffer, reinterpret_cast<void*>(&export_host_buffer)}, {0, nullptr}}};
  nb::class_<HostBuffer>(module, "HostBuffer", nb::type_slots(slots.data()))
      .def(nb::init<std::size_t, Device>(), WithoutGil());
  nb::class_<HostBufferCache>(module, "HostBufferCache")
      .def(nb::new_(&HostBufferCache::create))
      .def("take", &HostBufferCache::take, WithoutGil())
      .def("begin_pass", &HostBufferCache::begin_pass, WithoutGil());
}

void bind_activation_planning(nb::module_& module) {
  using Schedule = ActivationSchedule;
  nb::class_<Schedule::Actions>(module, "ActivationActions")
      .def_ro("offload", &Schedule::Actions::offload)
      .def_ro("release", &Schedule::Actions::release)
      .def_ro("fetch", &Schedule::Actions::fetch);
  nb::class_<Schedule>(module, "ActivationSchedule")
      .def("save", &Schedule::save)
      .def("end_forward", &Schedule::end_forward)
      .def("use", &Schedule::use)
      .def("note_kept_alive", &Schedule::note_kept_alive);
  nb::class_<ActivationPlanner>(module, "ActivationPlanner")
      .def(nb::init<std::optional<double>>(), nb::arg().none())
      .def_prop_ro("has_plan",
                   [](const ActivationPlanner& self) { return self.plan().has_value(); })
      .def("wants_next_pass", &ActivationPlanner::wants_next_pass)
      .def("schedule", [](const ActivationPlanner& self,
                          std::size_t window) { return Schedule(self.plan(), window); })
      .def("compare",
           [](ActivationPlanner& self, const Schedule& pass) { self.compare(pass.trace()); })
      .def("learn", [](ActivationPlanner& self, const Schedule& pass, std::vector<double> intervals,
                       double stalled, double rate) {
        self.learn(pass.trace(), std::move(intervals), stalled, pass.is_planned(), rate);
      });
}

void bind_state_planning(nb::module_& module) {
  nb::class_<StatePiece>(module, "StatePiece")
      .def_ro("begin", &StatePiece::begin)
      .def_ro("end", &StatePiece::end)
      .def_ro("offsets", &StatePiece::offsets)
      .def_ro("fetch_after", &StatePiece::fetch_after);
  module.def(
      "plan_state",
      [](std::vector<std::pair<std::vector<std::size_t>, std::size_t>> sizes,
         std::optional<std::size_t> ring_bytes, std::size_t least_piece_bytes) {
        std::vector<ParameterState> parameters;
        parameters.reserve(sizes.size());
        for (auto& [tensors, more] : sizes) parameters.push_back({std::move(tensors), more});
        StatePlan plan = plan_state(parameters, ring_bytes, least_piece_bytes);
        return std::pair(std::move(plan.pieces), plan.ring_bytes);
      },
      nb::arg(), nb::arg().none(), nb::arg());
}

}  // namespace

void bind_offload(nb::module_& module) {
  bind_host_buffers(module);
  bind_activation_planning(module);
  bind_state_planning(module);
  module.def("copy_in_stream_order", &copy_in_stream_order);
  module.def("measure_link_rate", [](nb::handle pinned, nb::handle source) {
    Operands ends;
    ends.add_one(pinned, Use::untracked_write);
    ends.add_one(source, Use::read);
    const nb::gil_scoped_release released;
    return measure_link_rate(ends.tensors()[0], ends.tensors()[1]);
  });
}

}  // namespace headrace::python
