// The tensor readers of NumPy, Paddle and PyTorch.
#include <nanobind/stl/optional.h>

#include <cstring>
#include <optional>

#include "dlpack.h"
#include "tensor_reader.h"
#include "torch_storage.h"

namespace headrace::python {
namespace {

class ArrayReader final : public TensorReader {
 public:
  ArrayReader(Hooks given, const nb::type_object& ndarray)
      : TensorReader(std::move(given), true),
        ndarray_(reinterpret_cast<PyTypeObject*>(ndarray.ptr())) {}

  // NumPy refuses to resize an array that has a weak reference, even with `refcheck=False`.
  void hold(nb::handle object, const Tensor& /*tensor*/, Views& views) const override {
    PyObject* owner = object.ptr();
    while (fields_of(owner).base != nullptr &&
           PyObject_TypeCheck(fields_of(owner).base, ndarray_)) {
      owner = fields_of(owner).base;
    }
    views.owners.append(object);
    views.owners.append(nb::weakref(owner));
  }

 private:
  // These two mirror the leading members of PyArray_Descr and PyArrayObject_fields, which are the
  // same in every release of NumPy 1 and 2.
  struct Descriptor {
    PyObject head;
    PyTypeObject* scalar_type;
    char kind;
    char code;
    char byte_order;
    char flags;
    int number;
  };
  struct Fields {
    PyObject head;
    void* data;
    int rank;
    const std::int64_t* shape;
    const std::int64_t* strides;
    PyObject* base;
    const Descriptor* dtype;
    int flags;
  };
  static constexpr int writeable_flag = 0x400;

  static const Fields& fields_of(PyObject* array) { return *reinterpret_cast<Fields*>(array); }

  bool locate(nb::handle object, bool writable, Layout& out) const override {
    const Fields& array = fields_of(object.ptr());
    out = {.kind = static_cast<std::uint64_t>(array.dtype->number) << 8U |
                   static_cast<unsigned char>(array.dtype->byte_order),
           .data = array.data,
           .rank = static_cast<std::size_t>(array.rank),
           .shape = array.shape,
           .strides = array.strides};
    return !writable || (array.flags & writeable_flag) != 0;
  }

  PyTypeObject* ndarray_;
};

class ExchangeReader : public TensorReader {
 public:
  // `is_exportable(tensor)` says whether it is safe to pass a tensor to the exchange table.
  ExchangeReader(Hooks given, const Exchange& exchange, nb::object is_exportable)
      : TensorReader(std::move(given)),
        exchange_(exchange),
        is_exportable_(std::move(is_exportable)) {}

 protected:
  bool locate(nb::handle object, bool /*writable*/, Layout& out) const override {
    return call(is_exportable_, object).is(Py_True) && export_view(object, out);
  }

  bool export_view(nb::handle object, Layout& out) const {
    Exported view;
    if (!exchange_.view(object, view)) {
      PyErr_Clear();  // `describe` gives the reason in our words.
      return false;
    }
    out.kind = std::uint64_t{view.dtype.code} << 8U | std::uint64_t{view.dtype.bits} << 16U |
               static_cast<std::uint64_t>(view.device.device_type) << 24U |
               static_cast<std::uint64_t>(view.device.device_id) << 32U;
    out.data = static_cast<std::byte*>(view.data) + view.byte_offset;
    out.rank = static_cast<std::size_t>(view.ndim);
    out.shape = view.shape;
    out.strides = view.strides;
    return view.data != nullptr && (view.strides != nullptr || view.ndim == 0);
  }

 private:
  Exchange exchange_;
  nb::object is_exportable_;
};

// Offsets in bytes, which headrace/torch/_storage.py finds at run time. The first is that of the
// c10::TensorImpl pointer in a Python tensor, and the others are within the c10::TensorImpl.
struct TensorOffsets {
  std::size_t impl;
  std::size_t storage;
  std::size_t version_counter;
  std::size_t version;  // This one is within the object that `version_counter` points to.
  std::size_t dtype;
  std::size_t dispatch_keys;
  std::uint64_t lazy_keys;  // These bits mark a lazily conjugated or negated view.
};

template <typename T>
T field_at(const void* object, std::size_t offset) {
  T value;
  std::memcpy(&value, static_cast<const std::byte*>(object) + offset, sizeof(T));
  return value;
}

class TorchReader final : public ExchangeReader {
 public:
  // Without `tensor`, every tensor is left to `describe`.
  TorchReader(Hooks given, const Exchange& exchange, nb::object data_ptr,
              const StorageOffsets& storage, std::optional<TensorOffsets> tensor)
      : ExchangeReader(std::move(given), exchange, {}),
        data_ptr_(std::move(data_ptr)),
        storage_(storage),
        tensor_(tensor) {}

  [[nodiscard]] bool is_guarded(nb::handle object) const override {
    if (!tensor_) return true;
    const auto* impl = field_at<const void*>(object.ptr(), tensor_->impl);
    auto* address = field_at<std::byte*>(impl, tensor_->storage);
    return address != nullptr && TorchStorage(address, storage_).may_act_on_write();
  }

  // The views hold the storage, since assigning to `tensor.data` releases a tensor's memory.
  void hold(nb::handle object, const Tensor& tensor, Views& views) const override {
    StorageHolds::of(views).add(call(hooks.owner_of, object), storage_, tensor);
  }

  [[nodiscard]] bool note_write(nb::handle object) const override {
    if (!tensor_) return false;
    const auto* impl = field_at<const void*>(object.ptr(), tensor_->impl);
    // An inference tensor has no counter.
    if (auto* counter = field_at<std::byte*>(impl, tensor_->version_counter)) {
      ++std::atomic_ref(*reinterpret_cast<std::uint32_t*>(counter + tensor_->version));
    }
    return true;
  }

 private:
  bool locate(nb::handle object, bool /*writable*/, Layout& out) const override {
    if (!tensor_) return false;
    const auto* impl = field_at<const void*>(object.ptr(), tensor_->impl);
    auto* address = field_at<std::byte*>(impl, tensor_->storage);
    const auto keys = field_at<std::uint64_t>(impl, tensor_->dispatch_keys);
    if (address == nullptr || (keys & tensor_->lazy_keys) != 0) return false;
    const TorchStorage storage(address, storage_);
    if (storage.data() == nullptr) return false;
    // Asking for a writable address ends any lazy clone, and tells a save's guard of the write.
    if (storage.may_act_on_write() && !ask_for_address(object)) return false;
    if (!export_view(object, out)) return false;
    // DLPack has one code for several of PyTorch's dtypes.
    out.kind |= field_at<std::uint8_t>(impl, tensor_->dtype);
    out.memory_end = storage.end();
    return true;
  }

  [[nodiscard]] bool ask_for_address(nb::handle object) const {
    if (nb::steal(PyObject_CallOneArg(data_ptr_.ptr(), object.ptr())).is_valid()) return true;
    PyErr_Clear();  // `describe` asks again.
    return false;
  }

  void check_memory(nb::handle object, const Tensor& tensor) const override {
    TorchStorage(call(hooks.owner_of, object), storage_).check_has(tensor);
  }

  nb::object data_ptr_;
  StorageOffsets storage_;
  std::optional<TensorOffsets> tensor_;
};

}  // namespace

void bind_framework_readers(nb::module_& module) {
  using Hooks = TensorReader::Hooks;
  using Offset = std::size_t;
  nb::class_<TensorOffsets>(module, "TensorOffsets")
      .def(nb::init<Offset, Offset, Offset, Offset, Offset, Offset, std::uint64_t>());
  nb::class_<ArrayReader, TensorReader>(module, "ArrayReader")
      .def(nb::init<Hooks, const nb::type_object&>());
  nb::class_<ExchangeReader, TensorReader>(module, "ExchangeReader")
      .def(nb::init<Hooks, const Exchange&, nb::object>());
  nb::class_<TorchReader, TensorReader>(module, "TorchReader")
      .def(nb::init<Hooks, const Exchange&, nb::object, const StorageOffsets&,
                    std::optional<TensorOffsets>>(),
           nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg().none());
}

}  // namespace headrace::python
