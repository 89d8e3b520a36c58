#include "table.h"

#include <utility>

namespace headrace::python {
namespace {

constexpr Py_ssize_t most_columns = 256;

// A long string is left out, so that making a row's node stores no tensor.
bool is_cell(PyObject* value) {
  return PyUnicode_CheckExact(value) ? PyUnicode_GET_LENGTH(value) < fewest_data_bytes
                                     : is_scalar(value);
}

}  // namespace

Table::Table(nb::object keys, nb::list columns)
    : keys_(std::move(keys)), columns_(std::move(columns)) {
  bool is_valid = width() > 0 && (keys_.is_none() || (PyList_CheckExact(keys_.ptr()) &&
                                                      PyList_GET_SIZE(keys_.ptr()) == width()));
  for (Py_ssize_t i = 0; is_valid && i < width(); ++i) {
    is_valid = PyList_CheckExact(column(i)) && PyList_GET_SIZE(column(i)) == rows();
  }
  if (!is_valid)
    throw nb::value_error("the columns of a table do not match its keys or each other");
}

std::optional<Table> Table::of(const Items& items, std::vector<Py_ssize_t>& others) {
  if (items.size() < fewest_stored_items) return std::nullopt;
  const nb::handle first = items[0].ptr();
  const bool has_keys = PyDict_CheckExact(first.ptr());
  if (!has_keys && !PyTuple_CheckExact(first.ptr())) return std::nullopt;
  const auto width = static_cast<Py_ssize_t>(nb::len(first));
  if (width == 0 || width > most_columns) return std::nullopt;

  nb::list columns;
  for (Py_ssize_t i = 0; i < width; ++i) columns.append(nb::list());
  Table table(has_keys ? checked(PyDict_Keys(first.ptr())) : nb::none(), columns);
  for (Py_ssize_t i = 0; i < items.size(); ++i) {
    const nb::object item = items[i];
    if (table.fits(item)) {
      table.append(item);
    } else {
      others.push_back(i);
      if (2 * std::ssize(others) > items.size()) return std::nullopt;
    }
  }
  return table;
}

bool Table::fits(nb::handle value) const {
  PyObject* const object = value.ptr();
  if (keys_.is_none()) {
    bool fits = PyTuple_CheckExact(object) && PyTuple_GET_SIZE(object) == width();
    for (Py_ssize_t i = 0; fits && i < width(); ++i) fits = is_cell(PyTuple_GET_ITEM(object, i));
    return fits;
  }
  if (!PyDict_CheckExact(object) || PyDict_GET_SIZE(object) != width()) return false;
  PyObject* name = nullptr;
  PyObject* item = nullptr;
  for (Py_ssize_t position = 0, i = 0; PyDict_Next(object, &position, &name, &item) != 0; ++i) {
    if (!PyUnicode_CheckExact(name) || !PyUnicode_CheckExact(key(i)) || !is_cell(item))
      return false;
    if (name != key(i) && PyUnicode_Compare(name, key(i)) != 0) return false;
  }
  return true;
}

void Table::append(nb::handle row) {
  for (Py_ssize_t position = 0, i = 0; i < width(); ++i) {
    PyObject* item = nullptr;
    if (keys_.is_none()) {
      item = PyTuple_GET_ITEM(row.ptr(), i);
    } else {
      PyDict_Next(row.ptr(), &position, nullptr, &item);
    }
    checked(PyList_Append(column(i), item));
  }
}

nb::object Table::row(Py_ssize_t index) const {
  nb::object made = checked(keys_.is_none() ? PyTuple_New(width()) : PyDict_New());
  if (!keys_.is_none()) refill(made, index);
  for (Py_ssize_t i = 0; keys_.is_none() && i < width(); ++i) {
    PyTuple_SET_ITEM(made.ptr(), i, Py_NewRef(PyList_GET_ITEM(column(i), index)));
  }
  return made;
}

void Table::refill(nb::handle dict, Py_ssize_t index) const {
  if (PyDict_GET_SIZE(dict.ptr()) > 0 && !fits(dict)) PyDict_Clear(dict.ptr());
  for (Py_ssize_t i = 0; i < width(); ++i) {
    checked(PyDict_SetItem(dict.ptr(), key(i), PyList_GET_ITEM(column(i), index)));
  }
}

nb::object Table::node_of_row(Py_ssize_t index) const {
  nb::list content;
  for (Py_ssize_t i = 0; i < width(); ++i) {
    if (!keys_.is_none()) content.append(nb::handle(key(i)));
    content.append(nb::handle(PyList_GET_ITEM(column(i), index)));
  }
  return node_with(tag_of(keys_.is_none() ? Container::tuple : Container::dict), content);
}

}  // namespace headrace::python
