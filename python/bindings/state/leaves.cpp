// Finds the leaves of a live state: the tensors, objects and the like within its containers.
#include <unordered_set>

#include "nodes.h"

namespace headrace::python {
namespace {

bool is_plain_data(nb::handle value) {
  PyObject* const object = value.ptr();
  return is_scalar(value) || PyBytes_CheckExact(object) || PyByteArray_CheckExact(object) ||
         PyAnySet_CheckExact(object);
}

// Calls `visit(leaf, path)` for the leaves in order, until that returns true. A dataclass, or an
// instance of a container's subclass, is a leaf too, and is searched unless it has a state dict.
template <typename Visit>
class LeafSearch {
 public:
  // With `each_path`, a shared container is searched under each of its paths.
  LeafSearch(Visit visit, bool each_path) : visit_(std::move(visit)), each_path_(each_path) {}

  bool run(const nb::object& value, const ValuePath& path) {
    if (is_plain_data(value)) return false;
    const bool is_tracked = may_be_shared(value);
    nb::object members = nb::none();
    if (!container_of(value)) {
      if (visit_(value, path)) return true;
      members = members_function(value);
      if (members.is_none() && !is_searchable(value)) return false;
    }
    if (is_tracked && !seen_.insert(value.ptr()).second) return false;
    const RecursionLevel level;
    bool found = false;
    if (!members.is_none() || PyDict_Check(value.ptr())) {
      for_each_item(members.is_none() ? value : members(value),
                    [&](const nb::object& key, const nb::object& item) {
                      found = found || run(item, {path, key});
                    });
    } else {
      const Items items(value);
      for (Py_ssize_t i = 0; !found && i < items.size(); ++i) found = run(items[i], {path, i});
    }
    if (each_path_) seen_.erase(value.ptr());
    return found;
  }

 private:
  static bool is_searchable(nb::handle value) {
    PyObject* const object = value.ptr();
    auto* const deque = reinterpret_cast<PyTypeObject*>(type_of(Container::deque).ptr());
    return (PyDict_Check(object) || PyList_Check(object) || PyTuple_Check(object) ||
            PyObject_TypeCheck(object, deque)) &&
           !nb::hasattr(value.type(), "state_dict");
  }

  Visit visit_;
  bool each_path_;
  std::unordered_set<PyObject*> seen_;
};

}  // namespace

bool has_leaves(nb::handle value) {
  const auto stop = [](nb::handle, const ValuePath&) { return true; };
  return LeafSearch(stop, false).run(nb::borrow(value), ValuePath(nb::none()));
}

void bind_leaves(nb::module_& module) {
  module.def(
      "leaves_in",
      [](nb::handle value) {
        nb::list leaves;
        const auto add = [&](nb::handle leaf, const ValuePath&) {
          leaves.append(leaf);
          return false;
        };
        LeafSearch(add, false).run(nb::borrow(value), ValuePath(nb::none()));
        return leaves;
      },
      nb::arg().none());
  module.def(
      "leaves_by_path",
      [](nb::handle value, const nb::str& root) {
        nb::dict leaves;
        const auto add = [&](nb::handle leaf, const ValuePath& path) {
          leaves[path.text()] = leaf;
          return false;
        };
        LeafSearch(add, true).run(nb::borrow(value), ValuePath(root));
        return leaves;
      },
      nb::arg().none(), nb::arg());
}

}  // namespace headrace::python
