// The whole path of `copy`, `reload`, `concat` and `split`: each describes its tensors, checks
// them, orders the copy and starts it. Each returns the arguments of Python's `Task`.
#include <nanobind/stl/string.h>

#include <optional>
#include <utility>

#include "base/errors.h"
#include "memory/pages.h"
#include "ordering.h"
#include "tensors/operands.h"
#include "transfer/copy_request.h"

namespace headrace::python {
namespace {

// A copy that runs in the caller keeps the GIL if it is no larger than this. Taking the GIL back
// may take far longer than such a copy.
constexpr std::size_t bytes_with_gil = 256 << 10;

struct Reservation {
  std::shared_ptr<const void> room;
};

struct Result {
  nb::object value;
  nb::object make_value = nb::none();  // If this is not None, it builds the value later.
  bool is_new = false;  // The destinations were just allocated, so no queued work uses them.
};

nb::handle ended_task() {
  static const nb::handle task = nb::cast(PyTask{}).release();
  return task;
}

void run_in_caller(const CopyRequest& request) {
  std::optional<nb::gil_scoped_release> released;
  if (request.bytes() > bytes_with_gil) released.emplace();
  request.run_now();
}

PyTask queue_copy(const CopyRequest& request, Device device, const Order& order,
                  const Operands& dst, const Operands& src) {
  Views written;
  Views read;
  read.owners = written.owners;
  dst.hold(written);
  src.hold(read);
  const auto hold = PyObjectRef::of(written.owners);
  PyTask task{{}, hold, std::move(written.storages), std::move(read.storages)};
  const nb::gil_scoped_release released;
  task.task = request.queue_tracked(device, order, hold);
  return task;
}

// `dst` and `src` own the memory of the request's tensors.
nb::tuple start_request(CopyRequest request, const Operands& dst, const Operands& src,
                        nb::handle stream, const Result& result) {
  PyObjectRef::drop_released();
  request.dst_is_new = result.is_new;
  const Device device = request.dst.empty() ? Device() : request.device();
  const bool on_device = !request.dst.empty() && !request.dst.front().device.is_host();
  const auto if_on_host = [](const Operands& end) {
    const bool is_on_host = !end.tensors().empty() && end.tensors().front().device.is_host();
    return is_on_host ? MaybePinned{end.tensors(), end.known_pinned()} : MaybePinned{};
  };
  // A back end that cannot tell what is pinned stages the source at once, as pageable memory.
  if (on_device && src.known_pinned()) synchronize(streams_to_follow({if_on_host(src)}));
  const Order order = order_for(stream, device.is_host() ? std::nullopt : std::optional(device),
                                {result.is_new ? MaybePinned{} : if_on_host(dst), if_on_host(src)});
  if (result.is_new) std::ranges::for_each(dst.tensors(), advise_huge_pages);

  nb::object task = nb::borrow(ended_task());
  if (request.should_run_now(device, order)) {
    run_in_caller(request);
  } else if (!request.dst.empty()) {
    task = nb::cast(queue_copy(request, device, order, dst, src));
  }
  const nb::handle name = device.is_host() ? nb::handle(Py_None) : name_of(device);
  return nb::make_tuple(task, result.make_value, name, on_device, nb::none(), result.value);
}

nb::tuple copy_tensors(nb::handle dst, nb::handle src, nb::handle stream) {
  const Operands from(src, Use::read);
  const Operands to(dst, Use::write);
  auto request = CopyRequest::copy(to.tensors(), from.tensors());
  return start_request(std::move(request), to, from, stream, {nb::borrow(dst)});
}

// Gives a list of results the form of the argument that they came from.
nb::object in_form(const nb::object& results, bool is_batch, bool is_tuple) {
  if (!is_batch) return results[0];
  return is_tuple ? nb::tuple(results) : results;
}

nb::tuple reload_into_new(nb::handle tensors, const Operands& from, nb::handle device,
                          nb::handle stream) {
  const bool is_batch = is_list_or_tuple(tensors);
  const bool is_tuple = PyTuple_Check(tensors.ptr());
  const std::span<const Tensor> sources = from.tensors();
  nb::list objects;
  std::size_t bytes = 0;
  for (std::size_t i = 0; i < sources.size(); ++i) {
    if (!from.reader(i).hooks.empty_like.is(from.reader(0).hooks.empty_like)) {
      fail(Kind::invalid, "a list that mixes frameworks needs out, or a call for each");
    }
    objects.append(from.object(i));
    bytes += sources[i].bytes();
  }
  const nb::object made =
      sources.empty() ? nb::object(objects)
                      : call(from.reader(0).hooks.empty_like, objects, nb::int_(bytes), device);
  if (PyList_Check(made.ptr())) {
    const Operands to(made, Use::untracked_write);
    return start_request(CopyRequest::copy(to.tensors(), sources), to, from, stream,
                         {.value = in_form(made, is_batch, is_tuple), .is_new = true});
  }

  // The results lie end to end in one flat tensor, and are cut from it while the copy runs.
  const Operands flat(nb::object(made[0]), Use::untracked_write);
  auto* address = static_cast<std::byte*>(flat.tensors().front().data);
  std::vector<Tensor> packed;
  packed.reserve(sources.size());
  for (const Tensor& source : sources) {
    packed.push_back(
        Tensor::over(address, source.dtype, source.shape, flat.tensors().front().device));
    address += source.bytes();
  }
  nb::object cut = made[1];
  if (is_tuple) cut = nb::cpp_function([cut] { return nb::tuple(cut()); });
  return start_request(CopyRequest::copy(packed, sources), flat, from, stream,
                       {.value = nb::none(), .make_value = cut, .is_new = true});
}

nb::tuple reload_tensors(nb::handle tensors, const nb::str& device, nb::handle out,
                         nb::handle stream) {
  const Operands from(tensors, Use::read);
  if (out.is_none()) return reload_into_new(tensors, from, device, stream);
  const Operands to(out, Use::write);
  if (!to.tensors().empty()) {
    const Device actual = to.tensors().front().device;
    if (!name_of(actual).equal(device)) {
      fail(Kind::invalid, "out is on ", actual.name(), ", not on ", device.c_str());
    }
  }
  auto request = CopyRequest::copy(to.tensors(), from.tensors());
  return start_request(std::move(request), to, from, stream, {nb::borrow(out)});
}

int axis_from(nb::handle axis) {
  int number = 0;
  if (PyLong_CheckExact(axis.ptr()) && nb::try_cast(axis, number)) return number;
  static const nb::handle check = package_function("headrace._base._checks", "int32");
  return nb::cast<int>(call(check, nb::str("axis"), axis));
}

nb::tuple concat_tensors(nb::handle tensors, nb::handle axis, nb::handle out, nb::handle stream) {
  const Operands from(is_list_or_tuple(tensors) ? nb::borrow(tensors) : nb::list(tensors),
                      Use::read);
  const int along = axis_from(axis);
  Result result{.value = nb::borrow(out), .is_new = out.is_none()};
  if (result.is_new) {
    nb::list shape;
    for (const std::int64_t extent : concat_shape(from.tensors(), along)) shape.append(extent);
    result.value = call(from.reader(0).hooks.empty, from.object(0), shape);
  }
  Operands to;
  to.add_one(result.value, result.is_new ? Use::untracked_write : Use::write);
  auto request = CopyRequest::concat(from.tensors(), along, to.tensors().front());
  return start_request(std::move(request), to, from, stream, result);
}

nb::tuple split_tensor(nb::handle whole, nb::handle outs, nb::handle axis, nb::handle stream) {
  const Operands to(outs, Use::write);
  Operands from;
  from.add_one(whole, Use::read);
  auto request = CopyRequest::split(from.tensors().front(), to.tensors(), axis_from(axis));
  return start_request(std::move(request), to, from, stream, {nb::borrow(outs)});
}

}  // namespace

void bind_transfer(nb::module_& module) {
  // Without this, nanobind would refuse None itself, in other words than ours.
  constexpr auto any = nb::arg().none();
  module.def("copy", &copy_tensors, any, any, any);
  module.def("reload", &reload_tensors, any, nb::arg(), any, any);
  module.def("concat", &concat_tensors, any, any, any, any);
  module.def("split", &split_tensor, any, any, any, any);

  nb::class_<Reservation>(module, "Reservation")
      .def("__init__", [](Reservation* self, std::size_t bytes) {
        PyObjectRef::drop_released();
        new (self) Reservation{reserve_pinned(bytes)};
      });
  module.def("set_pinned_budget", &set_pinned_budget);
}

}  // namespace headrace::python
