// Reads a framework's tensors through DLPack's C exchange table, several times faster than through
// their attributes.
#pragma once

#include <nanobind/ndarray.h>

#include "../bindings.h"

namespace headrace::python {

using Exported = nb::dlpack::dltensor;

class Exchange {
 public:
  // `capsule` is the `__dlpack_c_exchange_api__` of a tensor class.
  explicit Exchange(const nb::capsule& capsule);

  // Fills `out` with a view that is valid until Python code next runs. Returns false, with a Python
  // error set, if the framework cannot export the tensor. `tensor` must be one of the framework's
  // tensors, since the framework does not check.
  [[nodiscard]] bool view(nb::handle tensor, Exported& out) const noexcept {
    return view_(tensor.ptr(), &out) == 0;
  }

  // Returns a bytes object for each tensor, which encodes its address, shape and strides.
  [[nodiscard]] nb::list places(const nb::list& tensors) const;

 private:
  int (*view_)(void* object, Exported* out) = nullptr;
};

}  // namespace headrace::python
