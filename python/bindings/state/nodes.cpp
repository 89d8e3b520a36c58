#include "nodes.h"

#include <algorithm>
#include <array>

namespace headrace::python {
namespace {

// A tuple of fewer scalars is stored each time that it occurs. Whether two of those are one object
// is up to the compiler, and may differ between ranks.
constexpr Py_ssize_t shortest_shared_tuple = 16;

struct ContainerType {
  nb::handle type;
  nb::handle tag;
};

// The order is that of `Container`. This is filled when the module is imported.
std::array<ContainerType, 9> container_types;

template <typename Test>
std::optional<Container> find_container(const Test& test) {
  const auto* const found = std::ranges::find_if(container_types, test);
  if (found == container_types.end()) return std::nullopt;
  return static_cast<Container>(found - container_types.begin());
}

}  // namespace

nb::handle type_of(Container kind) { return container_types[static_cast<std::size_t>(kind)].type; }

nb::handle tag_of(Container kind) { return container_types[static_cast<std::size_t>(kind)].tag; }

std::optional<Container> container_of(nb::handle value) {
  return find_container([&](const ContainerType& each) { return each.type.is(value.type()); });
}

std::optional<Container> container_tagged(nb::handle tag) {
  if (!PyUnicode_CheckExact(tag.ptr())) return std::nullopt;
  const bool is_interned = PyUnicode_CHECK_INTERNED(tag.ptr()) != 0;
  return find_container([&](const ContainerType& each) {
    return is_interned ? each.tag.is(tag) : each.tag.equal(tag);
  });
}

nb::object handler_of(nb::handle value) {
  // The GIL guards this. A static initializer could deadlock, since an import may release the GIL.
  static nb::handle registry;
  if (!registry.is_valid()) {
    registry =
        nb::getattr(nb::module_::import_("headrace._state._type_registry"), "TYPES").release();
  }
  return registry[value.type()];
}

nb::object members_function(nb::handle value) {
  static const nb::handle members = interned("members");
  return nb::getattr(handler_of(value), members);
}

nb::object factory_named(nb::handle name) {
  for (const char* each :
       {"bool", "bytes", "dict", "float", "int", "list", "set", "str", "tuple"}) {
    if (name.equal(nb::str(each))) return nb::module_::import_("builtins").attr(each);
  }
  return nb::none();
}

bool is_worth_sharing(nb::handle value) {
  const auto kind = container_of(value);
  if (!kind) return PyByteArray_CheckExact(value.ptr()) || !members_function(value).is_none();
  if (kind == Container::frozenset) return PySet_GET_SIZE(value.ptr()) >= shortest_shared_tuple;
  if (kind != Container::tuple) return true;
  const Items items(value);
  bool is_small = items.size() < shortest_shared_tuple;
  for (Py_ssize_t i = 0; is_small && i < items.size(); ++i) is_small = is_scalar(items[i]);
  return !is_small;
}

nb::object node_with(nb::handle tag, nb::handle content) {
  nb::object node = checked(PyDict_New());
  checked(PyDict_SetItem(node.ptr(), tag.ptr(), content.ptr()));
  return node;
}

nb::handle ValuePath::text() const {
  static const nb::handle dot = interned(".");
  if (text_.is_valid()) return text_;
  const nb::object key = key_.is_valid() ? nb::borrow(key_) : nb::int_(index_);
  const nb::object last = checked(PyObject_Format(key.ptr(), nullptr));
  const nb::handle first = parent_->text();
  text_ = nb::len(first) == 0
              ? last
              : checked(PyUnicode_Join(dot.ptr(), nb::make_tuple(first, last).ptr()));
  return text_;
}

void bind_state(nb::module_& module) {
  const auto from = [](const char* source, const char* name, const char* tag) {
    return ContainerType{nb::getattr(nb::module_::import_(source), name).release(), interned(tag)};
  };
  container_types = {
      from("builtins", "dict", "dict"),          from("collections", "OrderedDict", "ordered_dict"),
      from("collections", "Counter", "counter"), from("collections", "defaultdict", "default_dict"),
      from("builtins", "list", "list"),          from("builtins", "tuple", "tuple"),
      from("collections", "deque", "deque"),     from("builtins", "set", "set"),
      from("builtins", "frozenset", "frozenset")};
  bind_flattener(module);
  bind_unflattener(module);
  bind_leaves(module);
  bind_tree_text(module);
  bind_stored_data(module);
  bind_overlapping_views(module);
}

}  // namespace headrace::python
