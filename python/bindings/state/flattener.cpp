// Walks a state, and makes the node of each value. It handles the built-in containers and the
// values that JSON has, and passes any other value to its handler in the type registry.
#include <algorithm>
#include <cmath>
#include <memory_resource>
#include <string>
#include <unordered_map>
#include <utility>
#include <vector>

#include "base/errors.h"
#include "nodes.h"
#include "table.h"

namespace headrace::python {
namespace {

constexpr int deepest_state = 64;

bool has_surrogates(PyObject* string) {
  const auto width = PyUnicode_KIND(string);
  for (Py_ssize_t i = 0; width != PyUnicode_1BYTE_KIND && i < PyUnicode_GET_LENGTH(string); ++i) {
    if (Py_UNICODE_IS_SURROGATE(PyUnicode_READ(width, PyUnicode_DATA(string), i))) return true;
  }
  return false;
}

bool is_its_own_node(nb::handle value) {
  PyObject* const object = value.ptr();
  if (PyUnicode_CheckExact(object)) {
    return PyUnicode_GET_LENGTH(object) < fewest_data_bytes && !has_surrogates(object);
  }
  if (PyLong_CheckExact(object)) {
    int overflow = 0;
    PyLong_AsLongLongAndOverflow(object, &overflow);
    return overflow == 0;
  }
  if (PyFloat_CheckExact(object)) return std::isfinite(PyFloat_AS_DOUBLE(object));
  return value.is_none() || PyBool_Check(object);
}

// What the walk knows of one state. It holds no entry, since those hold it.
struct Flattener {
  struct Seen {
    nb::object container;  // Holding it keeps its address from being used again.
    nb::object first_entry;
    nb::object last_entry{};
    nb::object node{};  // This is its node in the last entry. It is null while that is being made.
    nb::object label{};
  };

  // A row of a table that something else refers to, within the state or outside it.
  struct HeldRow {
    nb::dict table;
    Py_ssize_t position;
    nb::object node;
  };

  // Lists in its table each row that turned out to be shared. Call it once the walk has ended.
  void add_shared_rows() {
    for (const auto& [table, position, node] : std::exchange(held_rows, {})) {
      if (!label_of(node, labels).is_valid()) continue;
      auto rows = nb::cast<nb::list>(table.attr("setdefault")("shared_rows", nb::list()));
      rows.append(position);
      rows.append(node);
    }
  }

  // This has every container of the state, so its items come from one block after another.
  std::pmr::monotonic_buffer_resource arena;
  std::pmr::unordered_map<PyObject*, Seen> seen{&arena};
  std::vector<HeldRow> held_rows;
  std::unordered_map<PyObject*, nb::object> tabulated;  // The lists that have become tables.
  nb::dict labels;
  nb::list labelled;  // This keeps the nodes of `labels` alive.
  nb::dict label_counts;
  int depth = 0;
  std::size_t objects = 0;  // This counts the values with a state dict so far.
  nb::handle handled_path;  // This is the path of the value whose handler is running.
};

// Sets a variable for the length of a scope.
template <typename T>
class ScopedValue {
 public:
  ScopedValue(T& variable, T value)
      : variable_(variable), before_(std::exchange(variable, value)) {}
  ScopedValue(const ScopedValue&) = delete;
  ScopedValue& operator=(const ScopedValue&) = delete;
  ~ScopedValue() { variable_ = before_; }

 private:
  T& variable_;
  T before_;
};

// One call from Python. `entry` is a headrace._state._flatten.FlatEntry.
class FlattenCall {
 public:
  FlattenCall(Flattener& state, nb::handle entry)
      : state_(state), entry_(entry), is_key_(nb::cast<bool>(entry.attr("is_key"))) {}

  // A container that a handler flattens at its own path, such as a state dict, stands for the
  // handler's value. The handler may add to that node, so it is never shared.
  nb::object for_handler(const nb::object& value, const ValuePath& path) {
    const bool is_own = state_.handled_path.is_valid() && state_.handled_path.equal(path.text());
    return is_own && !is_its_own_node(value) ? unshared(value, path) : node_of(value, path);
  }

  nb::list nodes_of(const Items& items, const ValuePath& path) {
    nb::list nodes;
    for (Py_ssize_t i = 0; i < items.size(); ++i) nodes.append(node_of(items[i], {path, i}));
    return nodes;
  }

  nb::object container_node(Container kind, nb::handle value, const ValuePath& path) {
    if (is_mapping(kind)) return mapping_node(kind, value, path);
    nb::object content = is_set(kind) ? set_content(value, path) : list_content(value, path);
    if (kind == Container::list && PyList_CheckExact(content.ptr())) return content;
    nb::object node = node_with(tag_of(kind), content);
    if (kind == Container::deque) node["maxlen"] = value.attr("maxlen");
    return node;
  }

 private:
  [[noreturn]] void refuse(const ValuePath& path, const std::string& reason) const {
    const nb::object error = entry_.attr("refusal")(path.text(), reason.c_str());
    PyErr_SetObject(error.type().ptr(), error.ptr());
    throw nb::python_error();
  }

  nb::object node_of(const nb::object& value, const ValuePath& path) {
    if (is_its_own_node(value)) return value;
    return !is_key_ && is_worth_sharing(value) ? shared(value, path) : unshared(value, path);
  }

  // A container has one node in each entry, which gets a label when the container is seen again.
  nb::object shared(const nb::object& value, const ValuePath& path) {
    static const nb::handle name_attribute = interned("name");
    if (!name_.is_valid()) name_ = nb::getattr(entry_, name_attribute);
    const auto [found, is_new] = state_.seen.try_emplace(value.ptr(), value, name_);
    Flattener::Seen& seen = found->second;
    if (!is_new && !seen.node.is_valid()) refuse(path, "it contains itself; break the cycle");

    if (!is_new) label(seen);
    if (!name_.is(seen.last_entry)) {
      const std::size_t objects_before = state_.objects;
      seen.node.reset();
      try {
        seen.node = unshared(value, path);
      } catch (...) {
        state_.seen.erase(value.ptr());
        throw;
      }
      // An object is restored by its path, so a container of objects is stored under each.
      if (state_.objects != objects_before) return state_.seen.extract(value.ptr()).mapped().node;
      seen.last_entry = name_;
      if (!is_new) label(seen);
    }
    return seen.node;
  }

  // Labels count within the container's first entry, so that those of one entry do not depend on
  // which other entries a rank has.
  void label(Flattener::Seen& seen) {
    if (!seen.label.is_valid()) {
      const nb::object count = state_.label_counts.attr("get")(seen.first_entry, 0);
      state_.label_counts[seen.first_entry] = count + nb::int_(1);
      seen.label = nb::str("{}#{}").format(seen.first_entry, count);
    }
    if (label_of(seen.node, state_.labels).is_valid()) return;
    state_.labels[checked(PyLong_FromVoidPtr(seen.node.ptr()))] = seen.label;
    state_.labelled.append(seen.node);
  }

  nb::object unshared(const nb::object& value, const ValuePath& path) {
    static const nb::handle types = interned("types");
    static const nb::handle flatten = interned("flatten");
    static const nb::handle is_scalar_type = interned("is_scalar");
    static const nb::handle is_object = interned("is_object");
    const auto deeper = [&] {
      if (state_.depth == deepest_state) {
        refuse(path, text("it is nested over ", deepest_state, " deep, or contains itself"));
      }
      return ScopedValue(state_.depth, state_.depth + 1);
    };
    const auto kind = container_of(value);
    if (kind == Container::dict || kind == Container::list || kind == Container::tuple) {
      const auto level = deeper();
      return container_node(*kind, value, path);
    }
    const nb::object handler = nb::getattr(entry_, types)[value.type()];
    const auto call = [&] {
      const ScopedValue handled(state_.handled_path, path.text());
      return nb::getattr(handler, flatten)(entry_, value, path.text());
    };
    if (nb::getattr(handler, is_scalar_type).is(Py_True)) return call();
    const auto level = deeper();
    nb::object node = call();
    if (nb::getattr(handler, is_object).is(Py_True)) {
      ++state_.objects;
      if (state_.depth > 1 && PyDict_CheckExact(node.ptr())) node["object"] = true;
    }
    return node;
  }

  nb::object key_node(const nb::object& key, const ValuePath& path) {
    static const nb::handle flatten_key = interned("flatten_key");
    return is_its_own_node(key) ? key : entry_.attr(flatten_key)(key, path.text());
  }

  nb::object mapping_node(Container kind, nb::handle value, const ValuePath& path) {
    nb::list items;
    for_each_item(value, [&](const nb::object& key, const nb::object& item) {
      items.append(key_node(key, path));
      items.append(node_of(item, {path, key}));
    });
    nb::object node = node_with(tag_of(kind), items);
    if (kind == Container::default_dict) node["factory"] = factory_name(value, path);
    if (kind == Container::ordered_dict) {
      const nb::object metadata = nb::getattr(value, "_metadata", nb::none());
      if (!metadata.is_none()) node["metadata"] = node_of(metadata, {path, nb::str("_metadata")});
    }
    return node;
  }

  [[nodiscard]] nb::object factory_name(nb::handle value, const ValuePath& path) const {
    const nb::object factory = value.attr("default_factory");
    nb::object name = nb::getattr(factory, "__name__", nb::none());
    if (!factory_named(name).is(factory)) {
      refuse(path, "a defaultdict's factory must be a built-in type, such as list");
    }
    return name;
  }

  // Returns the node that refers to the stored numbers, or null if the items are not all such.
  nb::object stored_numbers(const Items& items, const ValuePath& path) {
    const auto packed = is_key_ ? std::nullopt : packed_numbers(items);
    if (!packed) return {};
    return entry_.attr("add_data")(packed->first, packed->second, path.text());
  }

  nb::object list_content(nb::handle value, const ValuePath& path) {
    const Items items(value);
    nb::object stored = stored_numbers(items, path);
    if (stored.is_valid()) return stored;
    std::vector<Py_ssize_t> others;
    const auto table = is_key_ ? std::nullopt : Table::of(items, others);
    if (!table) return nodes_of(items, path);

    nb::dict content;
    content["keys"] = table->keys().is_none() ? nb::none() : keys_of(table->keys(), path);
    content["columns"] = nodes_of(Items(table->columns()), {path, nb::str("columns")});
    nb::list other_nodes;
    for (const Py_ssize_t i : others) {
      other_nodes.append(i);
      other_nodes.append(node_of(items[i], {path, i}));
    }
    content["others"] = other_nodes;
    // A second walk of one list would make all of its held rows seem shared.
    if (!state_.tabulated.try_emplace(value.ptr(), nb::borrow(value)).second) return content;
    for (Py_ssize_t i = 0; i < items.size(); ++i) {
      const nb::object row = items[i];
      if (may_be_shared(row) && is_worth_sharing(row) && !std::ranges::binary_search(others, i)) {
        nb::object node = shared(row, {path, i});
        state_.held_rows.push_back({content, i, std::move(node)});
      }
    }
    return content;
  }

  nb::object keys_of(nb::handle keys, const ValuePath& path) {
    nb::list nodes;
    for (const nb::handle key : keys) nodes.append(key_node(nb::borrow(key), path));
    return nodes;
  }

  // The members are sorted. A set's own order depends on the process, which would make equal ranks
  // seem to differ.
  nb::object set_content(nb::handle value, const ValuePath& path) {
    const nb::object members = checked(PySequence_List(value.ptr()));
    if (!is_key_ && packed_numbers(Items(members))) {
      checked(PyList_Sort(members.ptr()));
      return stored_numbers(Items(members), path);
    }
    nb::object nodes = keys_of(members, path);
    static const nb::handle by_text =
        nb::cpp_function([](nb::handle node) { return tree_text(node); }, nb::arg().none())
            .release();
    nodes.attr("sort")(nb::arg("key") = by_text);
    return nodes;
  }

  Flattener& state_;
  nb::handle entry_;
  nb::object name_;  // The entry's name, once it has been needed.
  bool is_key_;      // A key or a set's member has to be whole in its node.
};

}  // namespace

void bind_flattener(nb::module_& module) {
  nb::class_<Flattener>(module, "Flattener")
      .def(nb::init<>())
      .def(
          "flatten",
          [](Flattener& self, nb::handle entry, nb::handle value, const nb::str& path) {
            return FlattenCall(self, entry).for_handler(nb::borrow(value), ValuePath(path));
          },
          nb::arg(), nb::arg().none(), nb::arg())
      .def("flatten_all",
           [](Flattener& self, nb::handle entry, nb::handle values, const nb::str& path) {
             return FlattenCall(self, entry).nodes_of(Items(values), ValuePath(path));
           })
      .def("flatten_container",
           [](Flattener& self, nb::handle entry, nb::handle value, const nb::str& path) {
             const auto kind = container_of(value);
             if (!kind) throw nb::type_error("expected a built-in container");
             return FlattenCall(self, entry).container_node(*kind, value, ValuePath(path));
           })
      .def(
          "text_of",
          [](Flattener& self, nb::handle tree) {
            self.add_shared_rows();
            return tree_text(tree, self.labels);
          },
          nb::arg().none());
}

}  // namespace headrace::python
