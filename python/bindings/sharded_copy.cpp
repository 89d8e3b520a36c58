#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <string>
#include <tuple>
#include <utility>

#include "bindings.h"

namespace headrace::python {
namespace {

// Describes one tensor by its name, its whole shape, and its shardings before and after the copy.
using Row = std::tuple<std::string, Dims, const Sharding*, const Sharding*>;

Resharder::Form form_with(nb::object function) {
  return [hold = PyObjectRef::of(std::move(function))](const std::vector<int>& ranks) {
    const nb::gil_scoped_acquire acquired;
    return nb::cast<Group>(hold->object()(ranks));
  };
}

PyTask start_copy(const Resharder& resharder, Views& dst, Views& src, const Order& order,
                  const std::vector<Row>& rows) {
  PyObjectRef::drop_released();
  const auto hold = PyObjectRef::of(nb::make_tuple(dst.owners, src.owners));
  std::vector<Tensor> new_pieces = dst.take(hold);
  std::vector<Tensor> pieces = src.take(hold);
  std::vector<DistTensor> results;
  std::vector<DistTensor> sources;
  for (std::size_t i = 0; i < rows.size(); ++i) {
    const auto& [name, shape, from, to] = rows[i];
    results.push_back({std::move(new_pieces.at(i)), shape, *to, name});
    sources.push_back({std::move(pieces.at(i)), shape, *from, name});
  }
  const nb::gil_scoped_release released;
  return {resharder.copy(results, sources, {.order = order}), hold, dst.storages, src.storages};
}

}  // namespace

void bind_sharded_copy(nb::module_& module) {
  nb::class_<Resharder>(module, "Resharder")
      .def("__init__",
           [](Resharder* self, int rank, nb::object form) {
             new (self) Resharder(rank, form_with(std::move(form)));
           })
      .def("copy", &start_copy)
      .def("close", &Resharder::close, nb::call_guard<nb::gil_scoped_release>());

  module.def("describe_plan",
             [](std::string_view name, const Dims& shape, const Sharding& from, const Sharding& to,
                int rank) { return describe_plan(parse_dtype(name), shape, from, to, rank); });
}

}  // namespace headrace::python
