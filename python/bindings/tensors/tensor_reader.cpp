#include "tensor_reader.h"

#include <unordered_map>

namespace headrace::python {
namespace {

// The GIL guards this. It keeps each class and each reader alive for good, since a call that is in
// progress may use them.
struct Readers {
  std::unordered_map<PyTypeObject*, TensorReader*> by_class;
  PyTypeObject* last_class = nullptr;
  TensorReader* last = nullptr;
};

Readers& readers() {
  static auto* const all = new Readers;
  return *all;
}

}  // namespace

nb::handle package_function(const char* module, const char* name) {
  // An import could release the GIL, which would deadlock within a static variable's initializer.
  const auto modules = nb::borrow<nb::dict>(PyImport_GetModuleDict());
  return nb::object(modules[module].attr(name)).release();
}

TensorReader& TensorReader::of(nb::handle object) {
  Readers& all = readers();
  PyTypeObject* const type = Py_TYPE(object.ptr());
  if (type == all.last_class) return *all.last;
  auto found = all.by_class.find(type);
  if (found == all.by_class.end()) {
    static const nb::handle make = package_function("headrace._framework._frameworks", "reader_of");
    auto* const made = nb::cast<TensorReader*>(call(make, object.type()).release());
    object.type().inc_ref();
    found = all.by_class.emplace(type, made).first;
  }
  all.last_class = type;
  all.last = found->second;
  return *all.last;
}

TensorReader::Found TensorReader::read(nb::handle object, bool writable, Tensor& out) {
  Layout layout;
  if (!locate(object, writable, layout)) return read_in_python(object, writable, out);
  const auto kind = std::ranges::find(kinds_, layout.kind, &KnownKind::key);
  if (kind == kinds_.end()) {
    Found found = read_in_python(object, writable, out);
    const auto bytes = static_cast<std::int64_t>(size_of(out.dtype));
    kinds_.push_back({layout.kind, out.dtype, bytes, out.device, found.known_pinned});
    return found;
  }
  out.data = layout.data;
  out.dtype = kind->dtype;
  out.device = kind->device;
  out.shape.resize(layout.rank);
  out.strides.resize(layout.rank);
  const std::int64_t unit = strides_in_bytes_ ? 1 : kind->element_bytes;
  auto end = reinterpret_cast<std::uintptr_t>(layout.data);
  bool is_empty = false;
  for (std::size_t axis = 0; axis < layout.rank; ++axis) {
    out.shape[axis] = layout.shape[axis];
    out.strides[axis] = layout.strides[axis] * unit;
    is_empty = is_empty || out.shape[axis] == 0;
    end += static_cast<std::uintptr_t>((out.shape[axis] - 1) * out.strides[axis]);
  }
  if (!is_empty && end + static_cast<std::uintptr_t>(kind->element_bytes) > layout.memory_end) {
    return read_in_python(object, writable, out);
  }
  return {.known_pinned = kind->known_pinned};
}

TensorReader::Found TensorReader::read_in_python(nb::handle object, bool writable, Tensor& out) {
  const nb::object answer = call(hooks.describe, object, nb::bool_(writable));
  out = tensor_of_row(nb::object(answer[1]), strides_in_bytes_);
  Found found{answer[0], nb::cast<bool>(answer[2])};
  check_memory(found.unwrapped, out);
  return found;
}

void TensorReader::hold(nb::handle object, const Tensor& /*tensor*/, Views& views) const {
  views.owners.append(call(hooks.owner_of, object));
}

bool TensorReader::note_write(nb::handle /*object*/) const { return hooks.note_write.is_none(); }

bool TensorReader::locate(nb::handle /*object*/, bool /*writable*/, Layout& /*out*/) const {
  return false;
}

void TensorReader::check_memory(nb::handle /*object*/, const Tensor& /*tensor*/) const {}

void bind_tensor_readers(nb::module_& module) {
  using namespace nb::literals;
  using Hooks = TensorReader::Hooks;
  nb::class_<Hooks>(module, "TensorHooks")
      .def(nb::init<nb::object, nb::object, nb::object, nb::object, nb::object>(), "describe"_a,
           "owner_of"_a.none(), "note_write"_a.none(), "empty"_a, "empty_like"_a);
  nb::class_<TensorReader>(module, "TensorReader").def(nb::init<Hooks>());
  bind_framework_readers(module);
  module.def("forget_tensor_readers", [] { readers() = {}; });
}

}  // namespace headrace::python
