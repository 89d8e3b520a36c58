// This file implements the hooks that pass each parameter's gradient to a Reducer. They run once
// for each parameter in each step, so for an ordinary gradient they run no Python code.
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <mutex>
#include <optional>
#include <tuple>
#include <utility>

#include "bindings.h"
#include "tensors/operands.h"

namespace headrace::python {
namespace {

// `GradientAccess` in _native.pyi describes these members.
struct GradientAccess {
  nb::object read;
  nb::object write;
  nb::object stream_getter;
  bool reuses_views = false;
};

using ParameterNames = std::vector<std::pair<std::string, bool>>;

std::vector<Reducer::Parameter> parameters_of(const ParameterNames& names, const Views& likes) {
  std::vector<Reducer::Parameter> parameters;
  for (const Tensor& like : likes.tensors) {
    const auto& [name, sparse] = names.at(parameters.size());
    parameters.push_back({name, like, sparse});
  }
  return parameters;
}

ReducerOptions reducer_options(std::size_t bucket_bytes, nb::callable allocate) {
  ReducerOptions options{.bucket_bytes = bucket_bytes};
  options.first_bucket_bytes = std::min(options.first_bucket_bytes, bucket_bytes);
  options.allocate = [make = PyObjectRef::of(std::move(allocate))](DType dtype, std::int64_t count,
                                                                   Device device) {
    const nb::gil_scoped_acquire acquired;
    const nb::object made = make->object()(headrace::name_of(dtype), count, device.name());
    auto& views = nb::cast<Views&>(made);
    return views.take(PyObjectRef::of(views.owners)).at(0);
  };
  return options;
}

// Serves a `GradientReducer` of _averaging.py, its owner. Python's collector cannot see this
// object's references, so between steps it has none that lead to a parameter.
class GradientHooks {
 public:
  GradientHooks(nb::handle owner, const Group& group, const ParameterNames& names,
                const Views& likes, std::size_t bucket_bytes, nb::callable allocate,
                GradientAccess access)
      : weak_owner_(owner),
        access_(std::move(access)),
        reducer_(group, parameters_of(names, likes),
                 reducer_options(bucket_bytes, std::move(allocate))),
        slots_(names.size()) {
    for (const Tensor& like : likes.tensors) {
      if (like.device.is_host() || stream_source_of(like.device) != nullptr) continue;
      stream_sources_.push_back({like.device, access_.stream_getter(like.device.name())});
    }
  }

  // A gradient that comes after the first of a step must not be added to that one, which its bucket
  // may be averaging.
  void before_accumulation(std::size_t index, nb::handle /*gradient*/) {
    const auto lock = locked();
    Slot& slot = slots_.at(index);
    if (slot.is_given && !std::exchange(slot.is_repeated, true)) set_gradient(index, nb::none());
  }

  void accumulated(std::size_t index, nb::handle /*parameter*/) {
    if (!enabled) return;
    const auto lock = locked();
    if (!owner_.is_valid()) {
      if (!hold_owner()) return;
      owner_.attr("begin_step")();
    }
    // Gradients move to their buckets one hook late, after the program's hooks have seen them.
    for (const std::size_t each : std::exchange(started_, {})) {
      if (!slots_[each].is_repeated) set_gradient(each, view_of(each));
      slots_[each].gradient.reset();
    }
    if (!slots_.at(index).is_given) give(index);
  }

  // Passes on the gradients that no hook did, such as those accumulated under `no_sync`. Returns
  // the parameters with a gradient that no bucket takes, because it is sparse or repeated.
  std::vector<std::size_t> give_the_rest() {
    const auto lock = locked();
    hold_owner();
    std::vector<std::size_t> others;
    for (std::size_t index = 0; index < slots_.size(); ++index) {
      const Slot& slot = slots_[index];
      if (slot.is_repeated || (!slot.is_given && !give(index))) others.push_back(index);
    }
    return others;
  }

  // Ends the averaging, and sets every parameter's gradient to its average or None. Returns the
  // index, the notes and that gradient of each parameter that has notes.
  nb::list finish() {
    const auto lock = locked();
    std::vector<Stream> streams;
    streams.reserve(stream_sources_.size());
    for (StreamSource& source : stream_sources_) streams.push_back(source.current());
    const std::vector<Reducer::Outcome> outcomes = finish_on(streams);
    PyObjectRef::drop_released();
    nb::list noted;
    for (std::size_t index = 0; const auto& [averaged, notes] : outcomes) {
      const nb::object average = averaged ? view_of(index) : nb::none();
      set_gradient(index, average);
      if (notes != 0) noted.append(nb::make_tuple(index, notes, average));
      ++index;
    }
    return noted;
  }

  void forget_step() {
    const auto lock = locked();
    for (Slot& slot : slots_) slot = {.view = std::move(slot.view)};
    started_.clear();
    parameters_.reset();
    owner_.reset();
  }

  void note(std::size_t index, Reducer::Notes notes) { reducer_.note(index, notes); }

  [[nodiscard]] std::tuple<std::size_t, std::int64_t, Dims> place(std::size_t index) const {
    const auto& [bucket, offset, view] = reducer_.place(index);
    Dims strides = view.strides;
    for (std::int64_t& stride : strides) stride /= static_cast<std::int64_t>(size_of(view.dtype));
    return {bucket, offset, strides};
  }

  bool enabled = true;

 private:
  struct Slot {
    nb::object view{};
    nb::object gradient{};  // This is kept until its bucket has started.
    bool is_given = false;
    bool is_repeated = false;
  };

  struct StreamSource {
    const Stream& current() {
      auto* const handle = reinterpret_cast<hr_stream>(nb::cast<std::uintptr_t>(call(get_handle)));
      if (!last || last->handle() != handle) last = Stream::borrow(device, handle);
      return *last;
    }

    Device device;
    nb::object get_handle;
    std::optional<Stream> last{};
  };

  // Each device may have an autograd thread, and the holder of the lock may need the GIL.
  std::unique_lock<std::recursive_mutex> locked() {
    std::unique_lock lock(mutex_, std::try_to_lock);
    if (!lock) {
      const nb::gil_scoped_release released;
      lock.lock();
    }
    return lock;
  }

  // Returns false if the owner has been freed.
  bool hold_owner() {
    nb::object owner = weak_owner_();
    if (owner.is_none()) return false;
    parameters_ = nb::cast<nb::tuple>(owner.attr("parameters"));
    owner_ = std::move(owner);
    return true;
  }

  StreamSource* stream_source_of(Device device) {
    const auto found = std::ranges::find(stream_sources_, device, &StreamSource::device);
    return found == stream_sources_.end() ? nullptr : &*found;
  }

  [[nodiscard]] nb::handle parameter(std::size_t index) const {
    return nb::borrow<nb::tuple>(parameters_)[index];
  }

  void set_gradient(std::size_t index, nb::handle gradient) const {
    call(access_.write, parameter(index), gradient);
  }

  // Returns false if the tensor cannot be accessed in place.
  static bool try_to_add(Operands& operands, nb::handle tensor) {
    try {
      operands.add_one(tensor, Use::read);
      return true;
    } catch (const nb::python_error& error) {
      if (!error.matches(PyExc_ValueError)) throw;
      return false;
    }
  }

  // Passes a parameter's gradient, if it has one, to its bucket. Returns false if it is sparse.
  bool give(std::size_t index) {
    nb::object gradient = call(access_.read, parameter(index));
    if (gradient.is_none()) return true;
    Operands operands;
    if (!try_to_add(operands, gradient)) {
      gradient = owner_.attr("dense_gradient")(index);
      if (gradient.is_none()) return false;
      operands.add_one(gradient, Use::read);
    }
    slots_[index].gradient = std::move(gradient);
    slots_[index].is_given = true;

    Tensor tensor = operands.tensors().front();
    std::optional<Stream> stream;
    if (StreamSource* source = stream_source_of(tensor.device)) stream = source->current();
    // On a device, the copy into the bucket runs on the gradient's own stream, so the allocator may
    // reuse the memory long before the device reaches the copy. A copy that blocks runs elsewhere.
    if (!stream || tensor.device.copy_blocks()) {
      Views views;
      operands.hold(views);
      tensor.owner = PyObjectRef::of(views.owners);
    }
    PyObjectRef::drop_released();
    const nb::gil_scoped_release released;
    started_ = reducer_.ready(index, std::move(tensor), stream);
    return true;
  }

  // Returns a parameter's part of its bucket, as a tensor of the framework.
  nb::object view_of(std::size_t index) {
    nb::object& view = slots_[index].view;
    // The program may have assigned to `grad.data`.
    if (Operands kept; view.is_valid() && try_to_add(kept, view) &&
                       kept.tensors().front().data == reducer_.place(index).view.data) {
      return view;
    }
    nb::object made = owner_.attr("new_view")(index);
    if (access_.reuses_views) view = made;
    return made;
  }

  // The parameters' values are read at once, or in the order of `streams`, so they need no holds.
  std::vector<Reducer::Outcome> finish_on(std::span<const Stream> streams) {
    const auto finish_with = [&](std::span<const Tensor> values) {
      const nb::gil_scoped_release released;
      return reducer_.finish(streams, values);
    };
    for (const nb::handle each : nb::borrow<nb::tuple>(parameters_)) {
      if (!TensorReader::of(each).is_guarded(each)) continue;
      const nb::object values = owner_.attr("values")();
      return finish_with(nb::cast<const Views&>(values).tensors);
    }
    return finish_with(Operands(parameters_, Use::read).tensors());
  }

  nb::weakref weak_owner_;
  GradientAccess access_;
  Reducer reducer_;
  std::vector<StreamSource> stream_sources_;

  std::recursive_mutex mutex_;
  std::vector<Slot> slots_;
  std::vector<std::size_t> started_;  // The last gradient started the buckets of these.
  // These two are set only during a step.
  nb::object owner_;
  nb::object parameters_;
};

}  // namespace

void bind_reducer(nb::module_& module) {
  using namespace nb::literals;
  nb::class_<GradientAccess>(module, "GradientAccess")
      .def(nb::init<nb::object, nb::object, nb::object, bool>(), "read"_a, "write"_a,
           "stream_getter"_a, "reuses_views"_a);
  nb::class_<GradientHooks>(module, "GradientHooks")
      .def(nb::init<nb::handle, const Group&, const ParameterNames&, const Views&, std::size_t,
                    nb::callable, GradientAccess>())
      .def_rw("enabled", &GradientHooks::enabled)
      .def("before_accumulation", &GradientHooks::before_accumulation, nb::arg(), nb::arg().none())
      .def("accumulated", &GradientHooks::accumulated, nb::arg(), nb::arg().none())
      .def("give_the_rest", &GradientHooks::give_the_rest)
      .def("note", &GradientHooks::note)
      .def("finish", &GradientHooks::finish)
      .def("forget_step", &GradientHooks::forget_step)
      .def("place", &GradientHooks::place);
}

}  // namespace headrace::python
