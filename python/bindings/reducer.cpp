// This file binds Reducer for Python.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <optional>
#include <tuple>
#include <utility>

#include "bindings.h"

namespace headrace::python {
namespace {

void construct(Reducer* self, const Group& group,
               const std::vector<std::pair<std::string, bool>>& names, Views& likes,
               std::size_t bucket_bytes, nb::callable allocate) {
  std::vector<Reducer::Parameter> parameters;
  for (Tensor& like : likes.take(nullptr)) {
    const auto& [name, sparse] = names.at(parameters.size());
    parameters.push_back({name, std::move(like), sparse});
  }
  ReducerOptions options{.bucket_bytes = bucket_bytes};
  options.first_bucket_bytes = std::min(options.first_bucket_bytes, bucket_bytes);
  options.allocate = [make = PyObjectRef::of(std::move(allocate))](DType dtype, std::int64_t count,
                                                                   Device device) {
    const nb::gil_scoped_acquire acquired;
    const nb::object made = make->object()(name_of(dtype), count, device.name());
    auto& views = nb::cast<Views&>(made);
    return views.take(PyObjectRef::of(views.owners)).at(0);
  };
  new (self) Reducer(group, std::move(parameters), std::move(options));
}

std::vector<std::size_t> ready(Reducer& self, std::size_t index, Views& views,
                               const std::optional<Stream>& stream) {
  PyObjectRef::drop_released();
  // On a device, the caller keeps the gradient alive until its bucket starts. The copy then runs on
  // the gradient's own stream, so the allocator may reuse the memory long before the device reaches
  // the copy.
  Tensor gradient = views.take(stream ? nullptr : PyObjectRef::of(views.owners)).at(0);
  const nb::gil_scoped_release released;
  return self.ready(index, std::move(gradient), stream);
}

std::vector<std::pair<bool, Reducer::Notes>> finish(Reducer& self,
                                                    const std::vector<Stream>& streams,
                                                    Views& views) {
  std::vector<std::pair<bool, Reducer::Notes>> outcomes;
  {
    const std::vector<Tensor> values = views.take(PyObjectRef::of(views.owners));
    const nb::gil_scoped_release released;
    for (const auto& [averaged, notes] : self.finish(streams, values))
      outcomes.emplace_back(averaged, notes);
  }
  PyObjectRef::drop_released();
  return outcomes;
}

}  // namespace

void bind_reducer(nb::module_& module) {
  using namespace nb::literals;
  nb::class_<Reducer>(module, "Reducer")
      .def("__init__", &construct)
      .def("ready", &ready, "index"_a, "gradient"_a, "stream"_a.none())
      .def("note", &Reducer::note)
      .def("finish", &finish)
      .def("place", [](const Reducer& self, std::size_t index) {
        const auto& [bucket, offset, view] = self.place(index);
        Dims strides = view.strides;
        for (std::int64_t& stride : strides)
          stride /= static_cast<std::int64_t>(size_of(view.dtype));
        return std::tuple(bucket, offset, strides);
      });
}

}  // namespace headrace::python
