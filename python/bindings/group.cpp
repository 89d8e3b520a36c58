// This file binds Group and its calls for Python.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <cstdint>
#include <optional>
#include <utility>

#include "base/errors.h"
#include "bindings.h"
#include "comm/channel/engine_registry.h"
#include "comm/common/request.h"
#include "ordering.h"
#include "rendezvous.h"
#include "runtime/scheduler.h"
#include "tensors/operands.h"
#include "tensors/torch_storage.h"

namespace headrace::python {
namespace {

struct Sender {
  std::shared_ptr<int> rank = std::make_shared<int>(any_rank);
};

// `in_order` is the synchronous call of torch.distributed. It blocks on the host, and runs on the
// current stream on a device. It gives no task.
enum class Pace : std::uint8_t { background, blocking, in_order };

const Tensor& only(Tensors tensors) {
  if (tensors.size() != 1) fail(Kind::invalid, "expected one tensor, not ", tensors.size());
  return tensors.front();
}

Views views_of(nb::handle tensors, Use use) {
  Views views;
  if (!tensors.is_none()) describe(views, tensors, use);
  return views;
}

CallOptions options_for(const Views& outs, const Views& ins, Pace pace, nb::handle stream,
                        std::optional<double> timeout) {
  CallOptions options{.blocking = pace != Pace::background};
  if (timeout) options.timeout = duration_of(*timeout);
  std::optional<Device> device = accelerator_of(outs.tensors);
  if (!device) device = accelerator_of(ins.tensors);
  if (!device) {
    options.order =
        order_for(stream, {}, {{outs.tensors, outs.known_pinned}, {ins.tensors, ins.known_pinned}});
    return options;
  }
  options.order = order_for(stream, device);
  if (pace == Pace::in_order) {
    options.blocking = false;
    options.order.stream = options.order.follows.at(0);  // PyTorch's stream is listed first.
  }
  return options;
}

// Describes the tensors of a call, and runs `launch` on them without the GIL. It returns the task
// and the name of its device, which is None for the host.
template <typename Launch>
nb::object start_with(nb::handle written, nb::handle read, Pace pace, nb::handle stream,
                      std::optional<double> timeout, const Launch& launch) {
  Views outs = views_of(written, Use::untracked_write);
  Views ins = views_of(read, Use::read);
  const CallOptions options = options_for(outs, ins, pace, stream, timeout);
  outs.owners.append(ins.owners);
  const auto hold = PyObjectRef::of(outs.owners);
  const std::vector<Tensor> to = outs.take(hold);
  const std::vector<Tensor> from = ins.take(hold);
  PyObjectRef::drop_released();
  PyTask started{{}, hold, std::move(outs.storages), std::move(ins.storages)};
  {
    const nb::gil_scoped_release released;
    started.task = launch(to, from, options);
  }
  const Device device = started.task.device();
  // The tensors cannot be released early if a graph has captured them, or if the call has failed,
  // because the library may then go on using them.
  const TaskPtr& state = started.task.state();
  const bool has_failed = !device.is_host() && scheduler().failed(*state);
  started.can_release_early = !device.is_host() && !state->captured_at && !has_failed;

  if (pace == Pace::in_order) {
    if (has_failed) wait_interruptibly([&](auto limit) { return started.task.wait_for(limit); });
    for (const auto* side : {&started.written, &started.read}) {
      for (const auto& holds : *side) holds->release(true);
    }
    if (device.is_host()) started.can_release_early = true;  // The call has ended.
    started.release_tensors();
    return nb::none();
  }
  if (started.can_release_early) {
    started.unordered_callers = options.order.follows;
    if (options.order.stream) started.note_ordered(*options.order.stream);
  }
  return nb::make_tuple(std::move(started),
                        device.is_host() ? nb::handle(Py_None) : name_of(device));
}

// Calls the method of `group` that `operation` names. An in-place call has its tensors in `outs`.
nb::object start(const Group& group, Operation operation, nb::handle outs, nb::handle ins,
                 Reduction reduction, int peer, int tag, Pace pace, nb::handle stream,
                 std::optional<double> timeout, const Sender* sender) {
  const auto launch = [&](Tensors to, Tensors from, const CallOptions& options) -> Task {
    switch (operation) {
      case Operation::all_reduce:
        return group.all_reduce(to, reduction, options);
      case Operation::reduce:
        return group.reduce(to, peer, reduction, options);
      case Operation::broadcast:
        return group.broadcast(to, peer, options);
      case Operation::reduce_scatter:
        return group.reduce_scatter(to, from, reduction, options);
      case Operation::all_gather:
        return group.all_gather(to, from, options);
      case Operation::all_to_all:
        return group.all_to_all(to, from, options);
      case Operation::gather:
        return group.gather(to, only(from), peer, options);
      case Operation::scatter:
        return group.scatter(only(to), from, peer, options);
      case Operation::send:
        return group.send(only(from), peer, tag, options);
      case Operation::receive:
        return group.receive(only(to), peer, tag, options,
                             sender != nullptr ? sender->rank : nullptr);
      case Operation::barrier:
        group.barrier(options);
    }
    return {};
  };
  return start_with(outs, ins, pace, stream, timeout, launch);
}

// Lists the peer and the tag of each tensor.
using Routes = std::vector<std::pair<int, int>>;

std::vector<Message> messages_of(Tensors tensors, const Routes& routes) {
  std::vector<Message> messages;
  for (const Tensor& tensor : tensors) {
    const auto [peer, tag] = routes.at(messages.size());
    messages.push_back({tensor, peer, tag});
  }
  return messages;
}

nb::object start_batch(const Group& group, nb::handle outs, const Routes& sources, nb::handle ins,
                       const Routes& destinations, Pace pace, nb::handle stream,
                       std::optional<double> timeout) {
  return start_with(outs, ins, pace, stream, timeout,
                    [&](Tensors to, Tensors from, const CallOptions& options) {
                      return group.batch_send_receive(messages_of(from, destinations),
                                                      messages_of(to, sources), options);
                    });
}

void bind_names(nb::module_& module) {
  using enum Operation;
  nb::enum_<Operation> operations(module, "Operation");
  for (const Operation each : {all_reduce, reduce, reduce_scatter, broadcast, all_gather,
                               all_to_all, gather, scatter, send, receive, barrier}) {
    operations.value(std::string(name_of(each)).c_str(), each);
  }
  nb::enum_<Pace>(module, "Pace")
      .value("background", Pace::background)
      .value("blocking", Pace::blocking)
      .value("in_order", Pace::in_order);
  nb::enum_<Reduction> reductions(module, "Reduction");
  for (int i = 0; i <= static_cast<int>(Reduction::bit_xor); ++i) {
    reductions.value(std::string(name_of(static_cast<Reduction>(i))).c_str(),
                     static_cast<Reduction>(i));
  }
}

}  // namespace

void bind_group(nb::module_& module) {
  module.def(
      "open_collectives", [](Device device) { engine_factory_of(device)->unique_id(device); },
      WithoutGil());

  using namespace nb::literals;
  bind_names(module);
  nb::class_<Sender>(module, "Sender")
      .def(nb::init<>())
      .def_prop_ro("rank", [](const Sender& self) { return *self.rank; });

  nb::class_<Group>(module, "Group")
      .def("__init__",
           [](Group* self, nb::object rendezvous, int rank, int size, double timeout,
              std::vector<int> job_ranks) {
             auto wrapped = rendezvous_of(std::move(rendezvous));
             const nb::gil_scoped_release released;
             new (self) Group(std::move(wrapped), rank, size,
                              {duration_of(timeout), std::move(job_ranks), check_signals});
           })
      .def(
          "subgroup",
          [](const Group& self, const std::vector<int>& ranks) { return self.subgroup(ranks); },
          WithoutGil())
      .def_prop_ro("rank", &Group::rank)
      .def_prop_ro("size", &Group::size)
      .def_prop_ro("engine", &Group::engine)
      .def_prop_ro(
          "resource",
          [](const Group& self) { return reinterpret_cast<std::uintptr_t>(self.resource()); })
      .def("start", &start, "operation"_a, "outs"_a.none(), "ins"_a.none(), "reduction"_a, "peer"_a,
           "tag"_a, "pace"_a, "stream"_a.none(), "timeout"_a.none(), "sender"_a.none())
      .def("start_batch", &start_batch, "outs"_a, "sources"_a, "ins"_a, "destinations"_a, "pace"_a,
           "stream"_a.none(), "timeout"_a.none())
      .def("awaited", &Group::awaited)
      .def("close", [](const Group& self) { self.close(); }, WithoutGil());
}

}  // namespace headrace::python
