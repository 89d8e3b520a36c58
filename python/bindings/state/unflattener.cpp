// Walks a saved tree beside the caller's state, and plans the restore of each node. It handles the
// built-in containers and the values that JSON has, and passes any other node to its handler. It
// changes nothing in the state: a live container gets its new items when the plan finishes.
#include <nanobind/stl/string.h>

#include <algorithm>
#include <string>
#include <unordered_map>
#include <unordered_set>
#include <vector>

#include "nodes.h"
#include "table.h"

namespace headrace::python {
namespace {

// The Python objects that the walk uses.
struct UnflattenHooks {
  nb::object source = nb::module_::import_("headrace._state._unflatten");
  nb::object absent = source.attr("ABSENT");
  nb::object registry = nb::module_::import_("headrace._state._type_registry");
  nb::object tags = registry.attr("TYPES").attr("tags");
  nb::object builder_for = registry.attr("builder_for");
  nb::object dict_observers = source.attr("DICT_OBSERVERS");
  nb::object holds_live_objects = source.attr("holds_live_objects");
  nb::object nested_object = source.attr("nested_object");
  nb::object unsaved_items = source.attr("unsaved_items");
  nb::object must_keep_length = source.attr("must_keep_length");
};

const UnflattenHooks& unflatten_hooks() {
  // The GIL guards this. A static initializer could deadlock, since an import may release the GIL.
  static const UnflattenHooks* hooks = nullptr;
  if (hooks == nullptr) hooks = new UnflattenHooks;
  return *hooks;
}

nb::handle kind_of_node(nb::handle tags, nb::handle node) {
  static const nb::handle value = interned("value");
  if (PyList_CheckExact(node.ptr())) return tag_of(Container::list);
  if (!PyDict_CheckExact(node.ptr())) return value;
  PyObject* key = nullptr;
  for (Py_ssize_t position = 0; PyDict_Next(node.ptr(), &position, &key, nullptr) != 0;) {
    if (checked(PySet_Contains(tags.ptr(), key)) != 0) return key;
  }
  PyErr_Format(PyExc_ValueError,
               "no kind of value has the members %R; if a later release saved it, upgrade headrace",
               checked(PyDict_Keys(node.ptr())).ptr());
  throw nb::python_error();
}

nb::object metadata_of(nb::handle mapping) { return nb::getattr(mapping, "_metadata", nb::none()); }

// `pairs` has each live container, followed by a container of the same type with its new items.
void refill_containers(const nb::list& pairs) {
  for (std::size_t i = 0; i + 1 < pairs.size(); i += 2) {
    const nb::object target = pairs[i];
    const nb::object source = pairs[i + 1];
    const auto kind = container_of(target);
    if (kind == Container::dict) {
      PyDict_Clear(target.ptr());
      checked(PyDict_Update(target.ptr(), source.ptr()));
    } else if (kind == Container::list) {
      checked(PyList_SetSlice(target.ptr(), 0, PY_SSIZE_T_MAX, source.ptr()));
    } else {
      target.attr("clear")();
      target.attr(kind == Container::deque ? "extend" : "update")(source);
    }
    if (kind == Container::default_dict) {
      target.attr("default_factory") = source.attr("default_factory");
    } else if (kind == Container::ordered_dict && !metadata_of(source).is_none()) {
      target.attr("_metadata") = metadata_of(source);
    }
  }
}

// What the walk knows of one restore. It holds neither the plan nor an entry, since those hold it.
struct Unflattener {
  // The values that one shared container has been restored as.
  struct Restored {
    // The value for each target. The target is null for a new value.
    std::vector<std::pair<nb::object, nb::object>> by_target;
    // The value in its first place that no type handler lies above.
    nb::object in_state;
  };

  std::unordered_set<PyObject*> claimed;  // The live containers that will be refilled.
  std::unordered_map<std::string, Restored> shared;
};

// One call from Python. `entry` is a headrace._state._restore_plan.SavedEntry. A null target stands
// for none.
class UnflattenCall {
 public:
  UnflattenCall(Unflattener& state, nb::handle entry, bool is_whole_entry)
      : state_(state),
        entry_(entry),
        labels_(entry.attr("labels")),
        is_for_loader_(nb::cast<bool>(entry.attr("is_for_loader"))),
        is_whole_entry_(is_whole_entry) {}

  nb::object value_of(nb::handle node, nb::handle target, const ValuePath& path) {
    if (target.is(hooks_.absent) || (target.is_valid() && is_scalar(target))) target = {};
    if (!target.is_valid() && is_scalar(node)) return nb::borrow(node);
    const RecursionLevel level;
    const nb::handle label = label_of(node, labels_);
    return label.is_valid() ? shared(nb::cast<std::string>(label), node, target, path)
                            : unshared(node, target, path);
  }

  nb::object items_of(nb::handle content, nb::handle target, const ValuePath& path) {
    const bool is_sequence =
        target.is_valid() && (PyList_Check(target.ptr()) || PyTuple_Check(target.ptr()) ||
                              nb::isinstance(target, type_of(Container::deque)));
    const Items had(is_sequence ? nb::borrow(target) : nb::tuple());
    const auto target_at = [&](Py_ssize_t i) { return i < had.size() ? had[i] : nb::object(); };
    nb::list items;
    if (!PyDict_CheckExact(content.ptr())) {
      add_values(items, Items(content), target_at, path);
    } else if (lookup(content, nb::str("columns")).is_valid()) {
      add_rows(items, content, target_at, path);
    } else {
      nb::object numbers = entry_.attr("numbers")(content);
      if (!is_sequence || !has_leaves(target)) return numbers;
      add_values(items, Items(numbers), target_at, path);
    }
    const auto count = static_cast<Py_ssize_t>(items.size());
    if (is_sequence && had.size() != count && has_leaves(target) &&
        nb::cast<bool>(hooks_.must_keep_length(entry_, target, count, path.text()))) {
      checked(PyList_SetSlice(items.ptr(), had.size(), PY_SSIZE_T_MAX, nullptr));
      for (Py_ssize_t i = count; i < had.size(); ++i) items.append(had[i]);
    }
    return items;
  }

 private:
  template <typename TargetAt>
  void add_values(nb::list& items, const Items& nodes, const TargetAt& target_at,
                  const ValuePath& path) {
    for (Py_ssize_t i = 0; i < nodes.size(); ++i) {
      items.append(value_of(nodes[i], target_at(i), {path, i}));
    }
  }

  template <typename TargetAt>
  void add_rows(nb::list& items, nb::handle content, const TargetAt& target_at,
                const ValuePath& path) {
    const Table table(value_of(nb::object(content["keys"]), {}, path),
                      nb::list(items_of(nb::object(content["columns"]), {}, path)));
    const Items others{nb::object(content["others"])};
    const Items shared_rows{content.attr("get")("shared_rows", nb::tuple())};
    std::vector<std::pair<nb::object, Py_ssize_t>> refilled;  // Each live dict, and its row.
    Py_ssize_t other = 0;
    Py_ssize_t shared_row = 0;
    for (Py_ssize_t i = 0, row = 0; row < table.rows() || other + 1 < others.size(); ++i) {
      const nb::object target = target_at(i);
      if (other + 1 < others.size() && (row == table.rows() || others[other].equal(nb::int_(i)))) {
        items.append(value_of(others[other + 1], target, {path, i}));
        other += 2;
      } else if (shared_row + 1 < shared_rows.size() &&
                 shared_rows[shared_row].equal(nb::int_(i))) {
        items.append(value_of(shared_rows[shared_row + 1], target, {path, i}));
        shared_row += 2;
        ++row;
      } else if (target.is_valid() && !table.fits(target)) {
        items.append(value_of(table.node_of_row(row++), target, {path, i}));
      } else if (target.is_valid() && claim(Container::dict, target, {})) {
        refilled.emplace_back(target, row++);
        items.append(target);
      } else {
        items.append(table.row(row++));
      }
    }
    if (refilled.empty()) return;
    plan().attr("then")(path.text(), nb::cpp_function([table, rows = std::move(refilled)] {
                          for (const auto& [dict, row] : rows) table.refill(dict, row);
                        }));
  }

  // A shared container comes back as one. A handler is never given a live container from elsewhere
  // in the state, though: that lacks its new items until the plan finishes, and a loader might
  // clear it before reading it.
  nb::object shared(const std::string& label, nb::handle node, nb::handle target,
                    const ValuePath& path) {
    if (target.is_valid() && !container_of(target) && !has_leaves(target)) target = {};
    Unflattener::Restored& restored = state_.shared[label];
    const bool has_first = is_whole_entry_ && restored.in_state.is_valid();
    if (has_first && !target.is_valid()) return restored.in_state;

    const auto known = std::ranges::find_if(
        restored.by_target, [&](const auto& each) { return each.first.is(target); });
    nb::object value = known == restored.by_target.end() ? nb::object() : known->second;
    if (!value.is_valid()) {
      value = unshared(node, target, path);
      restored.by_target.emplace_back(nb::borrow(target), value);
    }
    if (is_whole_entry_ && !has_first) restored.in_state = value;
    // A second container that holds live tensors stays where it is.
    return has_first && !has_leaves(target) ? restored.in_state : value;
  }

  nb::object unshared(nb::handle node, nb::handle target, const ValuePath& path) {
    static const nb::handle fill_attribute = interned("fill");
    if (is_for_loader_ && !target.is_valid() && may_be_nested_object(node)) {
      nb::object nested = hooks_.nested_object(entry_, node, path.text());
      if (!nested.is(hooks_.absent)) return nested;
    }
    if (target.is_valid() && !container_of(target)) {
      const nb::object fill = nb::getattr(handler_of(target), fill_attribute);
      if (!fill.is_none()) return fill(entry_, node, target, path.text());
    }
    const nb::handle tag = kind_of_node(hooks_.tags, node);
    const auto kind = container_tagged(tag);
    if (target.is_valid() && !can_fill(kind, tag, target) && has_leaves(target) &&
        nb::cast<bool>(hooks_.holds_live_objects(target))) {
      nb::str complaint("holds tensors or objects, but was saved as a {}");
      plan().attr("mismatch")(path.text(), complaint.format(tag));
      return nb::borrow(target);
    }
    if (is_scalar(node)) return nb::borrow(node);
    if (!kind) {
      const nb::handle given = target.is_valid() ? target : nb::handle(hooks_.absent);
      return hooks_.builder_for(node, tag)(entry_, node, given, path.text());
    }
    const nb::handle content = PyList_CheckExact(node.ptr()) ? node : lookup(node, tag);
    const nb::object value = is_mapping(*kind) ? mapping_of(*kind, node, content, target, path)
                                               : collection_of(*kind, node, content, target, path);
    return claim(*kind, target, value) ? refill_later(target, value, path) : value;
  }

  bool may_be_nested_object(nb::handle node) {
    static const nb::handle object = interned("object");
    if (!PyDict_CheckExact(node.ptr())) return false;
    if (!nested_.is_valid()) nested_ = plan().attr("nested");
    return nb::len(nested_) > 0 || lookup(node, object).is_valid();
  }

  static bool can_fill(std::optional<Container> kind, nb::handle tag, nb::handle target) {
    if (PyDict_Check(target.ptr())) return kind && is_mapping(*kind);
    return kind ? !is_mapping(*kind) && !is_set(*kind) : tag.equal(nb::str("named_tuple"));
  }

  nb::object collection_of(Container kind, nb::handle node, nb::handle content, nb::handle target,
                           const ValuePath& path) {
    if (kind == Container::tuple && !target.is_valid() && PyList_CheckExact(content.ptr())) {
      PyObject** const nodes = PySequence_Fast_ITEMS(content.ptr());
      if (std::all_of(nodes, nodes + PyList_GET_SIZE(content.ptr()), is_scalar)) {
        return checked(PyList_AsTuple(content.ptr()));
      }
    }
    nb::object items = items_of(content, target, path);
    if (kind == Container::list) return items;
    if (kind == Container::tuple) return checked(PyList_AsTuple(items.ptr()));
    return kind == Container::deque ? type_of(kind)(items, node["maxlen"]) : type_of(kind)(items);
  }

  nb::object mapping_of(Container kind, nb::handle node, nb::handle content, nb::handle target,
                        const ValuePath& path) {
    const Items saved(content);
    if (saved.size() % 2 != 0) throw nb::value_error("a key of a mapping has no value");
    const auto key_at = [&](Py_ssize_t i) { return value_of(saved[i], {}, path); };
    const bool has_items = target.is_valid() && PyDict_Check(target.ptr()) && nb::len(target) > 0;

    // These are the live items that the checkpoint lacks, and that stay. They are looked for only
    // once the keys turn out to differ.
    nb::object unsaved;
    bool has_compared = !has_items;
    const auto compare_keys = [&] {
      has_compared = true;
      Py_ssize_t matched = 0;
      for (Py_ssize_t i = 0; i < saved.size(); i += 2) {
        matched += checked(PyDict_Contains(target.ptr(), key_at(i).ptr()));
      }
      if (matched == PyDict_GET_SIZE(target.ptr())) return;
      unsaved = hooks_.unsaved_items(entry_, node, target, path.text());
      if (nb::len(unsaved) == 0) unsaved.reset();
    };
    if (has_items && PyDict_GET_SIZE(target.ptr()) != saved.size() / 2) compare_keys();

    nb::object mapping = kind == Container::dict ? checked(PyDict_New()) : type_of(kind)();
    for (Py_ssize_t i = 0; i < saved.size(); i += 2) {
      const nb::object key = key_at(i);
      const nb::object had = has_items ? nb::borrow(lookup(target, key)) : nb::object();
      if (!had.is_valid() && !has_compared) compare_keys();
      if (!had.is_valid() && unsaved.is_valid()) continue;
      const nb::object item = value_of(saved[i + 1], had, {path, key});
      checked(PyObject_SetItem(mapping.ptr(), key.ptr(), item.ptr()));
    }
    if (unsaved.is_valid()) mapping.attr("update")(unsaved);
    if (kind == Container::default_dict) {
      mapping.attr("default_factory") = factory_named(nb::object(node["factory"]));
    } else if (kind == Container::ordered_dict) {
      if (const nb::handle metadata = lookup(node, nb::str("metadata")); metadata.is_valid()) {
        mapping.attr("_metadata") = value_of(metadata, {}, {path, nb::str("_metadata")});
      }
    }
    if (has_items) notify_observers(target, path);
    return mapping;
  }

  void notify_observers(nb::handle target, const ValuePath& path) {
    for_each_item(hooks_.dict_observers, [&](const nb::object& key, const nb::object& observer) {
      if (lookup(target, key).is_valid()) observer(plan(), target, path.text());
    });
  }

  // Returns true if the target can be refilled in place, and has not been claimed before.
  bool claim(Container kind, nb::handle target, nb::handle value) {
    if (!target.is_valid() || !target.type().is(type_of(kind))) return false;
    if (kind == Container::tuple || kind == Container::frozenset) return false;
    if (kind == Container::deque &&
        !target.attr("maxlen").equal(nb::object(value.attr("maxlen")))) {
      return false;
    }
    return state_.claimed.insert(target.ptr()).second;
  }

  // Consecutive refills are one action of the plan.
  nb::object refill_later(nb::handle target, nb::handle value, const ValuePath& path) {
    static const nb::handle refills = interned("refills");
    nb::object pairs = nb::getattr(plan(), refills);
    if (pairs.is_none()) pairs = plan().attr("begin_refills")(path.text());
    checked(PyList_Append(pairs.ptr(), target.ptr()));
    checked(PyList_Append(pairs.ptr(), value.ptr()));
    return nb::borrow(target);
  }

  nb::handle plan() {
    if (!plan_.is_valid()) plan_ = entry_.attr("plan");
    return plan_;
  }

  const UnflattenHooks& hooks_ = unflatten_hooks();
  Unflattener& state_;
  nb::handle entry_;
  nb::dict labels_;
  bool is_for_loader_;
  bool is_whole_entry_;  // No type handler lies above the nodes of this call.
  nb::object plan_;
  nb::object nested_;
};

}  // namespace

void bind_unflattener(nb::module_& module) {
  nb::class_<Unflattener>(module, "Unflattener")
      .def(nb::init<>())
      .def(
          "unflatten",
          [](Unflattener& self, nb::handle entry, nb::handle node, nb::handle target,
             const nb::str& path, bool is_whole_entry) {
            return UnflattenCall(self, entry, is_whole_entry)
                .value_of(node, target, ValuePath(path));
          },
          nb::arg(), nb::arg().none(), nb::arg().none(), nb::arg(), nb::arg())
      .def(
          "unflatten_all",
          [](Unflattener& self, nb::handle entry, nb::handle nodes, nb::handle target,
             const nb::str& path) {
            return UnflattenCall(self, entry, false).items_of(nodes, target, ValuePath(path));
          },
          nb::arg(), nb::arg(), nb::arg().none(), nb::arg());
  module.def("refill_containers", &refill_containers);
  module.def(
      "kind_of",
      [](const nb::set& tags, nb::handle node) { return nb::borrow(kind_of_node(tags, node)); },
      nb::arg(), nb::arg().none());
}

}  // namespace headrace::python
