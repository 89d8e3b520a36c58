#include "dlpack.h"

#include <cstdint>

#include "base/errors.h"

namespace headrace::python {
namespace {

// This mirrors the leading members of DLPackExchangeAPI.
struct ExchangeTable {
  std::uint32_t major_version;
  std::uint32_t minor_version;
  const ExchangeTable* older;
  void* owning_calls[3];
  int (*view)(void* object, Exported* out);
};

}  // namespace

Exchange::Exchange(const nb::capsule& capsule) {
  const auto* table = static_cast<const ExchangeTable*>(capsule.data("dlpack_exchange_api"));
  while (table != nullptr && table->major_version != 1) table = table->older;
  if (table == nullptr || table->view == nullptr) {
    fail(Kind::invalid, "the framework does not export views by version 1 of DLPack");
  }
  view_ = table->view;
}

nb::list Exchange::places(const nb::list& tensors) const {
  nb::list all;
  Dims words;
  for (const nb::handle tensor : tensors) {
    Exported exported;
    if (!view(tensor, exported)) throw nb::python_error();
    words.assign({reinterpret_cast<std::int64_t>(exported.data),
                  static_cast<std::int64_t>(exported.byte_offset)});
    words.insert(words.end(), exported.shape, exported.shape + exported.ndim);
    words.insert(words.end(), exported.strides, exported.strides + exported.ndim);
    all.append(nb::bytes(words.data(), words.size() * sizeof(std::int64_t)));
  }
  return all;
}

void bind_dlpack(nb::module_& module) {
  nb::class_<Exchange>(module, "Exchange")
      .def(nb::init<const nb::capsule&>())
      .def("places", &Exchange::places);
}

}  // namespace headrace::python
