#include "ordering.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <cstdint>

#include "runtime/stream_capture.h"
#include "tensors/tensor_reader.h"

namespace headrace::python {
namespace {

std::vector<Stream> streams_in(const nb::object& list) {
  std::vector<Stream> streams;
  for (const nb::handle each : nb::borrow<nb::list>(list)) {
    streams.push_back(nb::cast<const Stream&>(each));
  }
  return streams;
}

std::vector<Stream> streams_in_use(std::optional<Device> except = {}) {
  static const nb::handle find =
      package_function("headrace._framework._frameworks", "streams_in_use");
  return streams_in(call(find, except ? name_of(*except) : nb::handle(Py_None)));
}

// Drops the streams that are capturing a graph, whose work does not run now.
std::vector<Stream> without_capturing(std::vector<Stream> streams) {
  std::erase_if(streams, [](const Stream& each) { return is_capturing(*each.state()); });
  return streams;
}

// Returns true if any of the host tensors begins in memory that is pinned for `device`.
bool has_pinned(std::initializer_list<MaybePinned> ends, Device device) {
  const auto is_pinned = [&](const Tensor& tensor) {
    if (!tensor.device.is_host() || tensor.bytes() == 0) return false;
    std::int32_t pinned = 0;
    device.check(device.backend().is_pinned(device.index(), tensor.data, 1, &pinned));
    return pinned != 0;
  };
  return std::ranges::any_of(ends, [&](const MaybePinned& end) {
    return end.known_pinned || std::ranges::any_of(end.tensors, is_pinned);
  });
}

// Returns those of `streams` that a call on these tensors has to follow.
std::vector<Stream> if_pinned(std::vector<Stream> streams,
                              std::initializer_list<MaybePinned> ends) {
  if (streams.empty()) return {};
  const nb::gil_scoped_release released;
  if (!has_pinned(ends, streams.front().device())) return {};
  return without_capturing(std::move(streams));
}

MaybePinned tensors_of(const Views* views) {
  return views != nullptr ? MaybePinned{views->tensors, views->known_pinned} : MaybePinned{};
}

}  // namespace

nb::handle name_of(Device device) {
  static auto& known = *new std::vector<std::pair<Device, nb::handle>>;
  for (const auto& [each, name] : known) {
    if (each == device) return name;
  }
  return known.emplace_back(device, nb::cast(device.name()).release()).second;
}

std::vector<Stream> current_streams(Device device) {
  static const nb::handle find =
      package_function("headrace._framework._frameworks", "current_streams");
  return streams_in(call(find, name_of(device)));
}

std::vector<Stream> streams_to_follow(std::initializer_list<MaybePinned> ends) {
  return if_pinned(streams_in_use(), ends);
}

void synchronize(std::span<const Stream> streams) {
  std::vector<Task> marks;
  for (const Stream& stream : streams) {
    const nb::gil_scoped_release released;
    marks.push_back(submit(stream, {}));
  }
  for (const Task& mark : marks) {
    wait_interruptibly([&](auto timeout) { return mark.wait_for(timeout); });
  }
}

Order order_for(nb::handle stream, std::optional<Device> device,
                std::initializer_list<MaybePinned> ends) {
  Order order;
  if (!stream.is_none()) {
    static const nb::handle convert =
        package_function("headrace._runtime._stream", "native_stream");
    order.stream = nb::cast<Stream>(call(convert, stream));
  }
  if (device) order.follows = current_streams(*device);
  if (std::ranges::all_of(ends, [](const MaybePinned& end) { return end.tensors.empty(); })) {
    return order;
  }
  for (Stream& each : if_pinned(streams_in_use(device), ends))
    order.follows.push_back(std::move(each));
  return order;
}

void bind_ordering(nb::module_& module) {
  using namespace nb::literals;
  nb::class_<Order>(module, "Order");  // NOLINT(bugprone-unused-raii): this registers the class.
  module.def(
      "order_for",
      [](nb::handle stream, std::optional<std::string_view> name, const Views* first,
         const Views* second) {
        const auto device = name ? std::optional(Device(*name)) : std::nullopt;
        return order_for(stream, device, {tensors_of(first), tensors_of(second)});
      },
      "stream"_a.none(), "device"_a.none(), "first"_a = nb::none(), "second"_a = nb::none());
  module.def("streams_to_follow",
             [](const Views& views) { return streams_to_follow({tensors_of(&views)}); });
  module.def("wait_until_filled",
             [](const Views& views) { synchronize(streams_to_follow({tensors_of(&views)})); });
  module.def("wait_for_current_streams",
             [] { synchronize(streams_to_follow({MaybePinned{.known_pinned = true}})); });
}

}  // namespace headrace::python
