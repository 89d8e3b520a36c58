#include "graph/kernel_program.h"

#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <cstdint>
#include <string>
#include <tuple>
#include <utility>
#include <vector>

#include "python_work.h"

namespace headrace::python {
namespace {

using graph::BufferIndex;
using graph::KernelProgram;

// These rows have the fields of the planner's structures, in order.
using Extents = std::vector<std::int64_t>;
using PartRows = std::vector<std::tuple<BufferIndex, std::int64_t, std::int64_t, Extents, Extents>>;
using KernelRow = std::tuple<std::string, PartRows, PartRows, std::vector<BufferIndex>, bool>;
using BufferRow = std::tuple<std::size_t, bool, bool>;

std::vector<graph::BufferPart> parts_of(const PartRows& rows) {
  std::vector<graph::BufferPart> parts;
  for (const auto& [buffer, offset, element, shape, strides] : rows) {
    parts.push_back({buffer, offset, element, shape, strides});
  }
  return parts;
}

// A plan, with what its program needs besides the work.
struct PyKernelPlan {
  PyKernelPlan(Device on, const std::vector<KernelRow>& kernel_rows,
               const std::vector<BufferRow>& buffer_rows, std::size_t at_once)
      : device(on), limit(at_once) {
    std::vector<graph::KernelSpec> kernels;
    for (const auto& [name, reads, writes, makes, is_ordered] : kernel_rows) {
      kernels.push_back({parts_of(reads), parts_of(writes), makes, is_ordered});
      names.push_back(name);
    }
    std::vector<graph::BufferSpec> buffers;
    buffers.reserve(buffer_rows.size());
    for (const auto& [bytes, is_given, is_kept] : buffer_rows) {
      buffers.push_back({bytes, is_given, is_kept});
    }
    plan = graph::KernelPlan::of(kernels, buffers, graph::logical_streams(device, limit),
                                 !device.is_host());
  }

  Device device;
  std::size_t limit;
  std::vector<std::string> names;
  graph::KernelPlan plan;
};

void make_kernel_program(KernelProgram* self, const PyKernelPlan& planned, const nb::list& works,
                         std::vector<Stream> streams) {
  std::vector<graph::Operation> operations;
  for (const nb::handle work : works) {
    operations.push_back(
        {nb::cast<const PythonWork&>(work).work, {.name = planned.names.at(operations.size())}});
  }
  new (self) KernelProgram(planned.device, planned.plan, std::move(operations), planned.limit,
                           std::move(streams));
}

}  // namespace

void bind_kernel_program(nb::module_& module) {
  nb::class_<PyKernelPlan>(module, "KernelPlan")
      .def(nb::init<Device, const std::vector<KernelRow>&, const std::vector<BufferRow>&,
                    std::size_t>())
      .def_prop_ro("frees", [](const PyKernelPlan& self) { return self.plan.frees; })
      .def_prop_ro("allocates", [](const PyKernelPlan& self) { return self.plan.allocates; })
      .def_prop_ro("peak_bytes", [](const PyKernelPlan& self) { return self.plan.peak_bytes; })
      .def_prop_ro("streams", [](const PyKernelPlan& self) {
        return std::min(self.limit, self.plan.assignment.streams.size());
      });

  nb::class_<KernelProgram>(module, "KernelProgram")
      .def("__init__", &make_kernel_program)
      .def("run", &KernelProgram::run, WithoutGil())
      .def("record",
           [](KernelProgram& self, std::vector<Stream> follows, nb::object recorder) {
             {
               const auto wrapped = recorder_of(std::move(recorder));
               const nb::gil_scoped_release released;
               self.record(std::move(follows), wrapped);
             }
             PyObjectRef::drop_released();
           })
      .def("graphviz", &KernelProgram::graphviz);

  module.def("default_streams", &graph::default_streams);
}

}  // namespace headrace::python
