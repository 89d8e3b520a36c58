// A long list of similar records, such as a log, is stored by column. Its rows then need no nodes,
// and its columns of numbers are stored as binary.
#pragma once

#include <optional>
#include <vector>

#include "nodes.h"

namespace headrace::python {

// The rows of a table are dicts with the same keys, or tuples of one length, and hold only scalars.
class Table {
 public:
  // Returns a table of the items that are like the first one, if they are many and most of the
  // list. The positions of the other items go to `others`.
  static std::optional<Table> of(const Items& items, std::vector<Py_ssize_t>& others);
  // `keys` is None for a table of tuples. Throws unless the columns are lists of one length.
  Table(nb::object keys, nb::list columns);

  [[nodiscard]] const nb::object& keys() const { return keys_; }
  [[nodiscard]] const nb::list& columns() const { return columns_; }
  [[nodiscard]] Py_ssize_t rows() const { return PyList_GET_SIZE(column(0)); }

  [[nodiscard]] nb::object row(Py_ssize_t index) const;
  // Gives a dict the items of a row, and no others.
  void refill(nb::handle dict, Py_ssize_t index) const;
  [[nodiscard]] nb::object node_of_row(Py_ssize_t index) const;
  // Returns true if the value could be a row.
  [[nodiscard]] bool fits(nb::handle value) const;

 private:
  [[nodiscard]] Py_ssize_t width() const { return PyList_GET_SIZE(columns_.ptr()); }
  [[nodiscard]] PyObject* column(Py_ssize_t i) const { return PyList_GET_ITEM(columns_.ptr(), i); }
  [[nodiscard]] PyObject* key(Py_ssize_t i) const { return PyList_GET_ITEM(keys_.ptr(), i); }
  void append(nb::handle row);

  nb::object keys_;
  nb::list columns_;
};

}  // namespace headrace::python
