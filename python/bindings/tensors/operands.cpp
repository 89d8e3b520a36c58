#include "operands.h"

#include <nanobind/stl/string.h>

namespace headrace::python {
namespace {

// Buffers that grew beyond this many tensors are freed, and not kept for the next call.
constexpr std::size_t most_idle_tensors = 1 << 14;
constexpr std::size_t most_idle_buffers = 4;

nb::tuple describe_for_python(nb::handle tensors, bool writable, bool tracked) {
  Views views;
  const Use write = tracked ? Use::write : Use::untracked_write;
  describe(views, tensors, writable ? write : Use::read);
  std::vector<Device> seen{Device()};
  nb::list devices;
  for (const Tensor& tensor : views.tensors) {
    if (std::ranges::find(seen, tensor.device) != seen.end()) continue;
    seen.push_back(tensor.device);
    devices.append(tensor.device.name());
  }
  return nb::make_tuple(std::move(views), devices);
}

}  // namespace

void describe(Views& views, nb::handle tensors, Use use) {
  const Operands operands(tensors, use);
  operands.hold(views);
  views.tensors.insert(views.tensors.end(), operands.tensors().begin(), operands.tensors().end());
}

std::vector<std::unique_ptr<Operands::Buffers>>& Operands::idle_buffers() {
  static auto* const idle = [] {
    auto* made = new std::vector<std::unique_ptr<Buffers>>;
    made->reserve(most_idle_buffers);
    return made;
  }();
  return *idle;
}

Operands::Operands() {
  auto& idle = idle_buffers();
  if (idle.empty()) {
    buffers_ = std::make_unique<Buffers>();
  } else {
    buffers_ = std::move(idle.back());
    idle.pop_back();
  }
}

Operands::~Operands() {
  for (Tensor& tensor : tensors()) tensor.owner.reset();
  buffers_->items.clear();
  auto& idle = idle_buffers();
  if (idle.size() < most_idle_buffers && buffers_->tensors.size() <= most_idle_tensors) {
    idle.push_back(std::move(buffers_));
  }
}

void Operands::add(nb::handle tensors, Use use) {
  if (!is_list_or_tuple(tensors)) return add_one(tensors, use);
  const std::size_t first = buffers_->items.size();
  // Reading a tensor may run Python code, which may change the list.
  for (Py_ssize_t i = 0; i < PySequence_Fast_GET_SIZE(tensors.ptr()); ++i) {
    read(PySequence_Fast_GET_ITEM(tensors.ptr(), i), use != Use::read);
  }
  if (use == Use::write) note_writes(first);
}

void Operands::add_one(nb::handle tensor, Use use) {
  read(tensor, use != Use::read);
  if (use == Use::write) note_writes(buffers_->items.size() - 1);
}

void Operands::read(nb::handle tensor, bool writable) {
  auto& [items, all] = *buffers_;
  nb::object object = nb::borrow(tensor);
  TensorReader& reader = TensorReader::of(object);
  if (all.size() == items.size()) all.emplace_back();
  TensorReader::Found found = reader.read(object, writable, all[items.size()]);
  known_pinned_ = known_pinned_ || found.known_pinned;
  items.push_back({std::move(object), std::move(found.unwrapped), &reader});
}

void Operands::note_writes(std::size_t first) const {
  const std::vector<Item>& items = buffers_->items;
  while (first < items.size()) {
    const TensorReader& reader = *items[first].reader;
    if (reader.note_write(items[first].object)) {
      ++first;
      continue;
    }
    nb::list run;
    while (first < items.size() && items[first].reader == &reader)
      run.append(items[first++].object);
    call(reader.hooks.note_write, run);
  }
}

void Operands::hold(Views& views) const {
  const Tensor* tensor = buffers_->tensors.data();
  for (const auto& [object, unwrapped, reader] : buffers_->items) {
    reader->hold(unwrapped.is_valid() ? unwrapped : object, *tensor++, views);
  }
  views.known_pinned = views.known_pinned || known_pinned_;
}

std::optional<Device> accelerator_of(std::span<const Tensor> tensors) {
  const Device host;
  const auto found =
      std::ranges::find_if(tensors, [&](const Tensor& each) { return each.device != host; });
  return found == tensors.end() ? std::nullopt : std::optional(found->device);
}

void bind_operands(nb::module_& module) {
  using namespace nb::literals;
  bind_tensor_readers(module);
  module.def("describe", &describe_for_python, "tensors"_a, nb::kw_only(), "writable"_a = false,
             "tracked"_a = true);
}

}  // namespace headrace::python
