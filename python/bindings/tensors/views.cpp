#include <nanobind/stl/string_view.h>

#include <cstdint>
#include <string_view>
#include <utility>

#include "../bindings.h"
#include "base/errors.h"
#include "checkpoint/save/save_plan.h"
#include "memory/pages.h"
#include "tensor_reader.h"

namespace headrace::python {
namespace {

Dims dims_from(nb::handle tuple) {
  const auto items = nb::cast<nb::tuple>(tuple);
  Dims dims(items.size());
  for (std::size_t i = 0; i < dims.size(); ++i) dims[i] = nb::cast<std::int64_t>(items[i]);
  return dims;
}

// Appends a view for each row.
void extend(Views& views, const nb::iterable& rows, bool strides_in_bytes,
            const nb::object& owner) {
  for (const nb::handle row : rows) views.tensors.push_back(tensor_of_row(row, strides_in_bytes));
  views.owners.append(owner);
}

}  // namespace

DType parse_dtype(std::string_view name) {
  const auto dtype = dtype_named(name);
  if (!dtype) fail(Kind::invalid, "there is no dtype ", name);
  return *dtype;
}

Tensor tensor_of_row(nb::handle row, bool strides_in_bytes) {
  const auto items = nb::cast<nb::tuple>(row);
  if (items.size() != 5) fail(Kind::invalid, "a row needs 5 items, not ", items.size());
  Tensor tensor{reinterpret_cast<void*>(nb::cast<std::uintptr_t>(items[0])),
                parse_dtype(nb::cast<std::string_view>(items[1])), dims_from(items[2]),
                dims_from(items[3]), nb::cast<const Device&>(items[4])};
  const auto unit = static_cast<std::int64_t>(strides_in_bytes ? 1 : size_of(tensor.dtype));
  for (std::int64_t& stride : tensor.strides) stride *= unit;
  return tensor;
}

std::vector<Tensor> Views::take(const std::shared_ptr<PyObjectRef>& hold) {
  struct Guarded {
    std::shared_ptr<PyObjectRef> hold;
    std::shared_ptr<StorageGuards> guards;  // These are destroyed first.
  };
  std::shared_ptr<const void> owner = hold;
  if (guards) owner = std::make_shared<Guarded>(Guarded{hold, std::move(guards)});
  for (Tensor& tensor : tensors) tensor.owner = owner;
  owners = nb::list();
  return std::exchange(tensors, {});
}

void bind_views(nb::module_& module) {
  nb::class_<Views>(module, "Views")
      .def(nb::init<>())
      .def("extend", &extend)
      .def("hold", [](Views& self, const nb::object& owner) { self.owners.append(owner); })
      .def("snapshot_bytes",
           [](const Views& self, Device device) {
             std::size_t total = 0;
             for (const Tensor& tensor : self.tensors) {
               if (tensor.device == device) total += round_up(tensor.bytes(), tensor_alignment);
             }
             return total;
           })
      .def_prop_ro("nbytes", [](const Views& self) {
        std::size_t total = 0;
        for (const Tensor& tensor : self.tensors) total += tensor.bytes();
        return total;
      });
}

}  // namespace headrace::python
