// Remembers Python values that a captured function has read, and finds the first that has changed.
#include <nanobind/stl/optional.h>

#include <cstddef>
#include <cstdint>
#include <optional>
#include <vector>

#include "python_work.h"

namespace headrace::python {
namespace {

// A model has thousands of such values, and they are checked at every call.
class ValueGuard {
 public:
  enum class Place : std::uint8_t { item, attribute, length };

  // A value that is not there reads as `absent`.
  explicit ValueGuard(nb::object absent) : absent_(std::move(absent)) {}

  // Returns the present value.
  nb::object add(Place place, nb::object owner, nb::object key) {
    Entry entry{std::move(owner), std::move(key), {}, place};
    entry.value = read(entry);
    return entries_.emplace_back(std::move(entry)).value;
  }

  [[nodiscard]] std::optional<std::size_t> first_changed(std::size_t start) const {
    for (std::size_t index = start; index < entries_.size(); ++index) {
      const Entry& entry = entries_[index];
      const nb::object now = read(entry);
      if (!now.is(entry.value) && !are_equal_constants(now, entry.value)) return index;
    }
    return std::nullopt;
  }

  // Shows the values to Python's collector, since a model may hold its own captured function.
  static int traverse(PyObject* self, visitproc visit, void* arg) {
    Py_VISIT(Py_TYPE(self));
    if (!nb::inst_ready(self)) return 0;
    for (const Entry& each : nb::inst_ptr<ValueGuard>(self)->entries_) {
      for (const nb::object* held : {&each.owner, &each.key, &each.value}) Py_VISIT(held->ptr());
    }
    return 0;
  }

 private:
  struct Entry {
    nb::object owner;
    nb::object key;
    nb::object value;
    Place place;
  };

  static bool are_equal_constants(nb::handle one, nb::handle other) {
    PyObject* object = one.ptr();
    const bool is_constant = PyFloat_CheckExact(object) || PyLong_CheckExact(object) ||
                             PyUnicode_CheckExact(object) || PyMethod_Check(object);
    return is_constant && one.type().is(other.type()) && one.equal(other);
  }

  [[nodiscard]] nb::object read(const Entry& entry) const {
    PyObject* owner = entry.owner.ptr();
    PyObject* found = nullptr;
    if (entry.place == Place::length) {
      const Py_ssize_t length = PyObject_Length(owner);
      found = length < 0 ? nullptr : PyLong_FromSsize_t(length);
    } else if (entry.place == Place::attribute) {
      found = PyObject_GetAttr(owner, entry.key.ptr());
    } else if (PyDict_Check(owner)) {
      found = Py_XNewRef(PyDict_GetItemWithError(owner, entry.key.ptr()));
    } else {
      found = PyObject_GetItem(owner, entry.key.ptr());
    }
    if (found != nullptr) return nb::steal(found);
    if (PyErr_Occurred() != nullptr && PyErr_ExceptionMatches(PyExc_Exception) == 0) {
      throw nb::python_error();
    }
    PyErr_Clear();
    return absent_;
  }

  nb::object absent_;
  std::vector<Entry> entries_;
};

}  // namespace

void bind_value_guard(nb::module_& module) {
  using namespace nb::literals;
  using Place = ValueGuard::Place;
  static const PyType_Slot slots[] = {
      {Py_tp_traverse, reinterpret_cast<void*>(&ValueGuard::traverse)}, {0, nullptr}};
  nb::class_<ValueGuard>(module, "ValueGuard", nb::type_slots(slots))
      .def(nb::init<nb::object>())
      .def(
          "add_item",
          [](ValueGuard& self, nb::object owner, nb::object key) {
            return self.add(Place::item, std::move(owner), std::move(key));
          },
          "owner"_a, "key"_a.none())
      .def("add_attribute",
           [](ValueGuard& self, nb::object owner, nb::object name) {
             return self.add(Place::attribute, std::move(owner), std::move(name));
           })
      .def("add_length",
           [](ValueGuard& self, nb::object owner) {
             return self.add(Place::length, std::move(owner), nb::none());
           })
      .def("first_changed", &ValueGuard::first_changed);
}

}  // namespace headrace::python
