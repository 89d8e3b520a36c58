// Converts the long values that are stored in tensors: bytes, strings and lists of numbers.
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <cstring>
#include <tuple>
#include <vector>

#include "nodes.h"

namespace headrace::python {
namespace {

// `convert` returns nothing for an item that has no exact form as a `Number`.
template <typename Number, typename Convert>
std::optional<std::pair<nb::object, const char*>> packed_as(const Items& items, const char* dtype,
                                                            const Convert& convert) {
  constexpr Py_ssize_t width = sizeof(Number);
  const Py_ssize_t count = items.size();
  nb::object bytes = checked(PyBytes_FromStringAndSize(nullptr, count * width));
  for (Py_ssize_t i = 0; i < count; ++i) {
    const std::optional<Number> number = convert(items[i].ptr());
    if (!number) return std::nullopt;
    std::memcpy(PyBytes_AS_STRING(bytes.ptr()) + (i * width), &*number, width);
  }
  return std::pair(std::move(bytes), dtype);
}

// Returns the bytes of each stored tensor, given by its id, dtype and shape.
nb::list read_data(Checkpoint& checkpoint,
                   const std::vector<std::tuple<std::size_t, std::string_view, Dims>>& rows) {
  nb::list all;
  std::vector<Checkpoint::Target> targets;
  targets.reserve(rows.size());
  for (const auto& [id, dtype, shape] : rows) {
    Tensor tensor = Tensor::over(nullptr, parse_dtype(dtype), shape);
    const nb::object bytes =
        checked(PyBytes_FromStringAndSize(nullptr, static_cast<Py_ssize_t>(tensor.bytes())));
    tensor.data = PyBytes_AS_STRING(bytes.ptr());
    all.append(bytes);
    targets.push_back({id, std::move(tensor)});
  }
  {
    const nb::gil_scoped_release released;
    checkpoint.read(targets);
  }
  return all;
}

}  // namespace

std::optional<std::pair<nb::object, const char*>> packed_numbers(const Items& items) {
  if (items.size() < fewest_stored_items) return std::nullopt;
  const nb::object first = items[0];
  if (PyFloat_CheckExact(first.ptr())) {
    return packed_as<double>(items, "float64", [](PyObject* item) {
      return PyFloat_CheckExact(item) ? std::optional(PyFloat_AS_DOUBLE(item)) : std::nullopt;
    });
  }
  if (PyBool_Check(first.ptr())) {
    return packed_as<bool>(items, "bool", [](PyObject* item) {
      return PyBool_Check(item) ? std::optional(item == Py_True) : std::nullopt;
    });
  }
  if (!PyLong_CheckExact(first.ptr())) return std::nullopt;
  return packed_as<std::int64_t>(items, "int64", [](PyObject* item) {
    int overflow = 1;
    const auto number = PyLong_CheckExact(item) ? PyLong_AsLongLongAndOverflow(item, &overflow) : 0;
    return overflow == 0 ? std::optional<std::int64_t>(number) : std::nullopt;
  });
}

void bind_stored_data(nb::module_& module) {
  module.attr("FEWEST_DATA_BYTES") = fewest_data_bytes;
  module.def("read_data", &read_data);
}

}  // namespace headrace::python
