// Reads a framework's tensors through DLPack's C exchange table, several times faster than through
// their attributes.
#include <nanobind/ndarray.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>

#include <cstdint>
#include <optional>
#include <string>
#include <utility>

#include "base/errors.h"
#include "bindings.h"

namespace headrace::python {
namespace {

using Exported = nb::dlpack::dltensor;

// This mirrors the leading members of DLPackExchangeAPI.
struct ExchangeTable {
  std::uint32_t major_version;
  std::uint32_t minor_version;
  const ExchangeTable* older;
  void* owning_calls[3];
  int (*view)(void* object, Exported* out);
};

class Exchange {
 public:
  explicit Exchange(const nb::capsule& capsule)
      : table_(static_cast<const ExchangeTable*>(capsule.data("dlpack_exchange_api"))) {
    while (table_ != nullptr && table_->major_version != 1) table_ = table_->older;
    if (table_ == nullptr || table_->view == nullptr) {
      fail(Kind::invalid, "the framework does not export views by version 1 of DLPack");
    }
  }

  // Appends a view of each tensor to `views`. `kind_of(tensor)` returns a dtype's name and a
  // device, and is called only when those differ from the previous tensor's.
  void describe(Views& views, const nb::list& tensors, const nb::list& addresses,
                const nb::callable& kind_of) const {
    if (addresses.size() != tensors.size()) fail(Kind::invalid, "each tensor needs one address");
    std::optional<Exported> last;
    DType dtype{};
    Device device;
    for (std::size_t i = 0; i < tensors.size(); ++i) {
      Exported exported = view_of(tensors[i]);
      if (!last || !is_same_kind(*last, exported)) {
        const auto [name, on] = nb::cast<std::pair<std::string, Device>>(kind_of(tensors[i]));
        dtype = parse_dtype(name);
        device = on;
        last = exported = view_of(tensors[i]);  // Running Python code invalidates a view.
      }
      Tensor& tensor = views.tensors.emplace_back(
          reinterpret_cast<void*>(nb::cast<std::uintptr_t>(addresses[i])), dtype,
          Dims(exported.shape, exported.shape + exported.ndim),
          Dims(exported.strides, exported.strides + exported.ndim), device);
      for (std::int64_t& stride : tensor.strides) {
        stride *= static_cast<std::int64_t>(size_of(dtype));
      }
    }
  }

  // Returns a bytes object for each tensor, which encodes its address, shape and strides.
  [[nodiscard]] nb::list places(const nb::list& tensors) const {
    nb::list all;
    Dims words;
    for (const nb::handle tensor : tensors) {
      const Exported exported = view_of(tensor);
      words.assign({reinterpret_cast<std::int64_t>(exported.data),
                    static_cast<std::int64_t>(exported.byte_offset)});
      words.insert(words.end(), exported.shape, exported.shape + exported.ndim);
      words.insert(words.end(), exported.strides, exported.strides + exported.ndim);
      all.append(nb::bytes(words.data(), words.size() * sizeof(std::int64_t)));
    }
    return all;
  }

 private:
  static bool is_same_kind(const Exported& a, const Exported& b) {
    return a.dtype == b.dtype && a.device.device_type == b.device.device_type &&
           a.device.device_id == b.device.device_id;
  }

  // The argument must be one of the framework's tensors, since the framework does not check.
  [[nodiscard]] Exported view_of(nb::handle tensor) const {
    Exported exported;
    if (table_->view(tensor.ptr(), &exported) != 0) throw nb::python_error();
    return exported;
  }

  const ExchangeTable* table_;  // The table lives as long as the process.
};

}  // namespace

void bind_dlpack(nb::module_& module) {
  nb::class_<Exchange>(module, "Exchange")
      .def(nb::init<const nb::capsule&>())
      .def("describe", &Exchange::describe)
      .def("places", &Exchange::places);
}

}  // namespace headrace::python
