// Declarations that the two walks over a state share. A node is a Python value of a kind that JSON
// has, and stands for a value of the state as docs/format.md defines.
#pragma once

#include <cstdint>
#include <optional>
#include <stdexcept>
#include <utility>

#include "../bindings.h"

namespace headrace::python {

void bind_flattener(nb::module_& module);
void bind_unflattener(nb::module_& module);
void bind_leaves(nb::module_& module);
void bind_tree_text(nb::module_& module);
void bind_stored_data(nb::module_& module);
void bind_overlapping_views(nb::module_& module);

// Bytes and strings of at least this length are stored in a tensor, and not in the tree.
inline constexpr Py_ssize_t fewest_data_bytes = 4096;
// So are lists of at least this many numbers or similar records.
inline constexpr Py_ssize_t fewest_stored_items = 1024;

// The containers that the walks handle themselves. The mappings come first.
enum class Container : std::uint8_t {
  dict,
  ordered_dict,
  counter,
  default_dict,
  list,
  tuple,
  deque,
  set,
  frozenset,
};

constexpr bool is_mapping(Container kind) { return kind <= Container::default_dict; }
constexpr bool is_set(Container kind) { return kind >= Container::set; }

nb::handle type_of(Container kind);
nb::handle tag_of(Container kind);
// Returns the kind of a value whose type is exactly that of a container.
std::optional<Container> container_of(nb::handle value);
std::optional<Container> container_tagged(nb::handle tag);
// Returns the factory of a defaultdict that a checkpoint may name, or None for any other name.
nb::object factory_named(nb::handle name);

// Returns the value's headrace._state._type_registry.TypeHandler.
nb::object handler_of(nb::handle value);
// Returns the function that gives what a dataclass or the like holds, or None for other values.
nb::object members_function(nb::handle value);

// Takes the new reference that a call of Python's C API returned, or throws its error.
inline nb::object checked(PyObject* result) {
  if (result == nullptr) throw nb::python_error();
  return nb::steal(result);
}

inline int checked(int status) {
  if (status < 0) throw nb::python_error();
  return status;
}

// Returns a string that lives as long as the process.
inline nb::handle interned(const char* text) {
  return checked(PyUnicode_InternFromString(text)).release();
}

// Returns a borrowed reference to a dict's value, or null if it has no such key.
inline nb::handle lookup(nb::handle dict, nb::handle key) {
  PyObject* const found = PyDict_GetItemWithError(dict.ptr(), key.ptr());
  if (found == nullptr && PyErr_Occurred() != nullptr) throw nb::python_error();
  return found;
}

// Returns true for None, and for an exact bool, int, float or str.
inline bool is_scalar(nb::handle value) {
  PyObject* const object = value.ptr();
  return PyUnicode_CheckExact(object) || PyLong_CheckExact(object) || PyFloat_CheckExact(object) ||
         PyBool_Check(object) || value.is_none();
}

// Returns true if a container may be reached in more than one way. The caller holds one reference,
// and the container's parent another. A third may be outside the state, and on only some ranks, so
// the answer may save work but must not change a tree.
inline bool may_be_shared(nb::handle container) { return Py_REFCNT(container.ptr()) > 2; }

// Returns true for a container that has to stay one, if a state holds it in several places.
bool is_worth_sharing(nb::handle value);

// Returns the node {tag: content}.
nb::object node_with(nb::handle tag, nb::handle content);

// Calls `visit(key, item)` for each item of a dict or of its subclass, in the order of `items()`.
template <typename Visit>
void for_each_item(nb::handle mapping, const Visit& visit) {
  if (!PyDict_CheckExact(mapping.ptr())) {
    for (const nb::handle pair : checked(PyMapping_Items(mapping.ptr()))) {
      visit(nb::object(pair[0]), nb::object(pair[1]));
    }
    return;
  }
  const Py_ssize_t size = PyDict_GET_SIZE(mapping.ptr());
  PyObject* key = nullptr;
  PyObject* item = nullptr;
  for (Py_ssize_t position = 0; PyDict_Next(mapping.ptr(), &position, &key, &item) != 0;) {
    visit(nb::borrow(key), nb::borrow(item));
    if (PyDict_GET_SIZE(mapping.ptr()) != size) {
      throw std::runtime_error("dictionary changed size during iteration");
    }
  }
}

// The items of a sequence, by index. Those of a list or a tuple are not copied.
class Items {
 public:
  explicit Items(nb::handle values)
      : values_(checked(PySequence_Fast(values.ptr(), "expected a sequence"))) {}

  [[nodiscard]] Py_ssize_t size() const { return PySequence_Fast_GET_SIZE(values_.ptr()); }
  // A handler may have shortened the list since its size was taken.
  nb::object operator[](Py_ssize_t index) const {
    if (index >= size()) throw std::runtime_error("list changed size during iteration");
    return nb::borrow(PySequence_Fast_GET_ITEM(values_.ptr(), index));
  }

 private:
  nb::object values_;
};

// The path of a value, such as "optim.state.0". Its text is made only if it is asked for.
class ValuePath {
 public:
  explicit ValuePath(nb::handle text) : text_(nb::borrow(text)) {}
  ValuePath(const ValuePath& parent, nb::handle key) : parent_(&parent), key_(key) {}
  ValuePath(const ValuePath& parent, Py_ssize_t index) : parent_(&parent), index_(index) {}

  [[nodiscard]] nb::handle text() const;

 private:
  const ValuePath* parent_ = nullptr;
  nb::handle key_;
  Py_ssize_t index_ = 0;
  mutable nb::object text_;
};

// Makes a recursion that is too deep raise RecursionError.
class RecursionLevel {
 public:
  RecursionLevel() {
    if (Py_EnterRecursiveCall(" in a state") != 0) throw nb::python_error();
  }
  RecursionLevel(const RecursionLevel&) = delete;
  RecursionLevel& operator=(const RecursionLevel&) = delete;
  ~RecursionLevel() { Py_LeaveRecursiveCall(); }
};

// Returns the label of a node that stands for a shared container, or null for any other node.
// `labels` is a dict of them by the node's id.
inline nb::handle label_of(nb::handle node, const nb::dict& labels) {
  return labels.empty() ? nb::handle() : lookup(labels, checked(PyLong_FromVoidPtr(node.ptr())));
}

// Returns a tree as compact JSON in ASCII. A node with a label is written out only the first time.
nb::object tree_text(nb::handle tree, const nb::dict& labels = {});

// Returns true if the value is, or contains, anything but containers and Python's plain values.
bool has_leaves(nb::handle value);

// Returns the bytes of a long list of only bools, floats or 64-bit ints, and their NumPy dtype.
std::optional<std::pair<nb::object, const char*>> packed_numbers(const Items& items);

}  // namespace headrace::python
