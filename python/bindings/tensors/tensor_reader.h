// Reads the tensors of one Python class, with no Python call for an ordinary tensor.
#pragma once

#include <cstdint>
#include <vector>

#include "../bindings.h"

namespace headrace::python {

// A reader knows where its framework keeps a tensor's address, shape and strides, but has no table
// of dtypes or devices. The adapter's `describe`, in Python, handles the first tensor of each dtype
// and device, and the reader remembers the answer. It also handles every unusual tensor, so each
// refusal is written once, there. Every method needs the GIL.
class TensorReader {
 public:
  // These are functions of the adapter. `Tensors` in _frameworks.py describes them.
  struct Hooks {
    nb::object describe;
    nb::object owner_of;    // This is None if the reader overrides `hold` and needs no help.
    nb::object note_write;  // This is None if the framework does not track writes.
    nb::object empty;
    nb::object empty_like;
  };

  // Says what `read` found besides the view.
  struct Found {
    nb::object unwrapped{};  // This is set if another object than the argument has the memory.
    bool known_pinned = false;
  };

  // Returns the reader for the class of `object`, and throws if that is no tensor or array.
  static TensorReader& of(nb::handle object);

  // This base class leaves every tensor to `describe`.
  explicit TensorReader(Hooks given, bool strides_in_bytes = false)
      : hooks(std::move(given)), strides_in_bytes_(strides_in_bytes) {}
  TensorReader(const TensorReader&) = delete;
  TensorReader& operator=(const TensorReader&) = delete;
  virtual ~TensorReader() = default;

  // Sets every member of `out` but the owner, or throws if the tensor cannot be accessed in place.
  Found read(nb::handle object, bool writable, Tensor& out);
  // Returns true if `read` may count as a write, which ends a save's guard or a lazy clone.
  [[nodiscard]] virtual bool is_guarded(nb::handle /*object*/) const { return false; }
  // Makes `views` keep the memory of a tensor that `read` has described as `tensor`.
  virtual void hold(nb::handle object, const Tensor& tensor, Views& views) const;
  // Tells autograd of a write to a tensor that `read` has described. Returns false if that takes a
  // call of the `note_write` hook.
  [[nodiscard]] virtual bool note_write(nb::handle object) const;

  const Hooks hooks;

 protected:
  // Describes a tensor in its framework's terms. The pointers are valid until Python code runs.
  struct Layout {
    std::uint64_t kind = 0;  // Two tensors have the same kind if they have one dtype and device.
    void* data = nullptr;
    std::size_t rank = 0;
    const std::int64_t* shape = nullptr;
    const std::int64_t* strides = nullptr;
    // If the framework knows where the memory ends, this is that address, and no stride is
    // negative.
    std::uintptr_t memory_end = UINTPTR_MAX;
  };

  // Returns false if the tensor is unusual.
  virtual bool locate(nb::handle object, bool writable, Layout& out) const;
  // Throws if the memory of a tensor that `describe` accepted is not all there.
  virtual void check_memory(nb::handle object, const Tensor& tensor) const;

 private:
  struct KnownKind {
    std::uint64_t key;
    DType dtype;
    std::int64_t element_bytes;
    Device device;
    bool known_pinned;
  };

  Found read_in_python(nb::handle object, bool writable, Tensor& out);

  bool strides_in_bytes_;  // Otherwise the framework counts strides in elements.
  std::vector<KnownKind> kinds_;
};

// Returns the view that the tuple (address, dtype, shape, strides, device) describes.
Tensor tensor_of_row(nb::handle row, bool strides_in_bytes);

// Calls a Python function with little overhead.
template <typename... Handles>
nb::object call(nb::handle function, const Handles&... arguments) {
  PyObject* all[] = {nullptr, arguments.ptr()...};
  PyObject* result = PyObject_Vectorcall(
      function.ptr(), all + 1, sizeof...(arguments) | PY_VECTORCALL_ARGUMENTS_OFFSET, nullptr);
  if (result == nullptr) throw nb::python_error();
  return nb::steal(result);
}

// Returns a function of one of the package's modules. Keep the result in a static variable.
nb::handle package_function(const char* module, const char* name);

void bind_tensor_readers(nb::module_& module);
void bind_framework_readers(nb::module_& module);

}  // namespace headrace::python
