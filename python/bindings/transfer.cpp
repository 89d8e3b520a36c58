#include <nanobind/stl/optional.h>
#include <nanobind/stl/vector.h>

#include <optional>
#include <utility>

#include "bindings.h"

namespace headrace::python {
namespace {

using Tensors = std::vector<Tensor>;

struct Reservation {
  std::shared_ptr<const void> room;
};

template <typename Start>
PyTask transfer(Views& dst, Views& src, const Start& start) {
  PyObjectRef::drop_released();
  const auto hold = PyObjectRef::of(nb::make_tuple(dst.owners, src.owners));
  const Tensors to = dst.take(hold);
  const Tensors from = src.take(hold);
  const nb::gil_scoped_release released;
  return {start(to, from), hold, dst.storages, src.storages};
}

}  // namespace

void bind_transfer(nb::module_& module) {
  module.def("copy", [](Views& dst, Views& src, const Order& order) {
    return transfer(dst, src,
                    [&](auto& to, auto& from) { return headrace::copy(to, from, order); });
  });
  module.def("concat", [](Views& out, Views& pieces, const Order& order, int axis) {
    return transfer(out, pieces,
                    [&](auto& to, auto& from) { return concat(from, axis, to.at(0), order); });
  });
  module.def("split", [](Views& outs, Views& whole, const Order& order, int axis) {
    return transfer(outs, whole,
                    [&](auto& to, auto& from) { return split(from.at(0), to, axis, order); });
  });
  module.def("concat_shape",
             [](const Views& pieces, int axis) { return concat_shape(pieces.tensors, axis); });

  nb::class_<Reservation>(module, "Reservation")
      .def("__init__", [](Reservation* self, std::size_t bytes) {
        PyObjectRef::drop_released();
        new (self) Reservation{reserve_pinned(bytes)};
      });
  module.def("set_pinned_budget", &set_pinned_budget);
}

}  // namespace headrace::python
