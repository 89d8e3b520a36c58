#include "python_work.h"

#include <nanobind/stl/pair.h>
#include <nanobind/stl/vector.h>

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <optional>
#include <utility>
#include <vector>

#include "graph/interpreted_work.h"
#include "runtime/operation_scope.h"
#include "thread_counter.h"

namespace headrace::python {
namespace {

nb::object checked_result(PyObject* result) {
  if (result == nullptr) throw nb::python_error();
  return nb::steal(result);
}

nb::object result_of(nb::handle function) {
  return checked_result(PyObject_CallNoArgs(function.ptr()));
}

// The thread-local modes of the frameworks, as they were when an operation was added.
struct Modes {
  // The modes are in force if each function gives its value.
  std::vector<std::pair<nb::object, bool>> probes;
  // This puts them in force, and returns an object whose `close` restores the earlier ones.
  nb::object enter;
  // These are called before the first operation of a session.
  std::vector<nb::object> set_ups;

  [[nodiscard]] bool are_in_force() const {
    return std::ranges::all_of(
        probes, [](const auto& each) { return result_of(each.first).is(Py_True) == each.second; });
  }
};

// Notices draws from the default random generators, by the bytes of their states that any draw
// changes. Asking the generators for their states would take longer than many operations do.
struct DrawWatch {
  struct State {
    std::vector<std::byte> bytes;
    nb::object held;
  };

  std::vector<std::pair<std::uintptr_t, std::size_t>> ranges;  // Addresses and sizes.
  nb::object held;    // This function gives an object that some draws replace instead.
  nb::object report;  // This is called after an operation that has drawn, and may raise.

  // Brings `state` up to date, and returns whether it had to change.
  bool update(State& state) const {
    nb::object now = result_of(held);
    bool has_changed = !now.is(state.held);
    state.held = std::move(now);
    std::size_t at = 0;
    for (const auto& [address, size] : ranges) {
      if (state.bytes.size() < at + size) state.bytes.resize(at + size);
      const auto* live = reinterpret_cast<const void*>(address);
      if (std::memcmp(&state.bytes[at], live, size) != 0) {
        std::memcpy(&state.bytes[at], live, size);
        has_changed = true;
      }
      at += size;
    }
    return has_changed;
  }
};

// Keeps the GIL, the thread's Python state and the last operation's modes for the next operation.
class PythonSession final : public graph::InterpretedWork::Session {
 public:
  PythonSession() = default;
  ~PythonSession() override {
    resume();
    try {
      leave_modes();
    } catch (nb::python_error& error) {
      error.discard_as_unraisable("restoring a thread's modes after an operation");
    }
  }

  void pause() noexcept override {
    if (paused_ == nullptr) paused_ = PyEval_SaveThread();
    knows_generators = false;
  }

  void resume() noexcept {
    if (paused_ != nullptr) PyEval_RestoreThread(std::exchange(paused_, nullptr));
  }

  // An operation may leave a mode changed, so this asks the framework every time.
  void enter(const Modes& modes) {
    if (!std::exchange(is_set_up_, true)) std::ranges::for_each(modes.set_ups, result_of);
    if (modes.are_in_force()) return;
    leave_modes();
    entered_ = result_of(modes.enter);
  }

 private:
  void leave_modes() {
    if (const nb::object entered = std::exchange(entered_, {})) entered.attr("close")();
  }

  const nb::gil_scoped_acquire acquired_;  // This outlives the Python objects below.
  PyThreadState* paused_ = nullptr;
  nb::object entered_;
  bool is_set_up_ = false;

 public:
  // These are the generators' states after the last operation, if that one was watched.
  DrawWatch::State generators;
  bool knows_generators = false;
};

// Autograd runs ready nodes by descending number, and adds up gradients in that order. Each thread
// counts its own nodes, so while this object lives the count is one that follows the program.
class NodeNumbers {
 public:
  NodeNumbers(std::uint64_t& counter, std::uint64_t run, std::uint64_t operation) noexcept
      : counter_(counter),
        before_(std::exchange(
            counter, first + ((((run % runs) * operations) + (operation % operations)) * nodes))) {}
  NodeNumbers(const NodeNumbers&) = delete;
  NodeNumbers& operator=(const NodeNumbers&) = delete;
  ~NodeNumbers() { counter_ = before_; }

 private:
  // A number lies above any thread's own count, and encodes the run, the operation and the node.
  static constexpr std::uint64_t first = 1ULL << 62U;
  static constexpr std::uint64_t runs = 1U << 18U;
  static constexpr std::uint64_t operations = 1U << 20U;
  static constexpr std::uint64_t nodes = 1U << 24U;

  std::uint64_t& counter_;
  std::uint64_t before_;
};

// Calls the function of a Python `Operation`, and stores its result there.
struct OperationCall {
  // This keeps alive a weak reference to the operation, and what the pointers below point to. The
  // function may refer to its program, and Python's collector cannot find a cycle through C++.
  std::shared_ptr<PyObjectRef> hold;
  nb::handle reference;
  bool takes_stream;
  const Modes* modes;
  const DrawWatch* draws;
  const ThreadCounter* node_count;
  std::uint64_t number;
  std::uint64_t runs = 0;

  void operator()(graph::InterpretedWork::Session& opened, const Stream& stream) {
    static const nb::handle result_name = PyUnicode_InternFromString("_result");
    // NOLINTNEXTLINE(cppcoreguidelines-pro-type-static-cast-downcast)
    auto& session = static_cast<PythonSession&>(opened);
    session.resume();
    try {
      const nb::object operation = result_of(reference);  // Every run holds its operations.
      nb::setattr(operation, result_name, nb::none());
      try {
        nb::setattr(operation, result_name, nb::make_tuple(perform(operation, session, stream)));
      } catch (const nb::python_error& error) {
        operation.attr("_raise")(error.value(), OperationScope::current()->is_captured);
      }
    } catch (const nb::python_error& error) {
      throw_carried(error);
    }
  }

  nb::object perform(nb::handle operation, PythonSession& session, const Stream& stream) {
    static const nb::handle function_name = PyUnicode_InternFromString("_perform");
    const nb::object function = nb::getattr(operation, function_name);
    session.enter(*modes);
    if (!std::exchange(session.knows_generators, false) && draws != nullptr)
      draws->update(session.generators);
    std::optional<NodeNumbers> numbers;
    if (node_count != nullptr) numbers.emplace(node_count->here(), runs++, number);

    nb::object value = takes_stream ? function(reinterpret_cast<std::uintptr_t>(stream.handle()))
                                    : result_of(function);
    if (draws != nullptr && draws->update(session.generators)) result_of(draws->report);
    session.knows_generators = draws != nullptr;
    return value;
  }
};

void make_python_work(PythonWork* self, nb::handle operation, bool takes_stream, nb::handle modes,
                      nb::handle draws, nb::handle node_count) {
  // Operations are numbered as they are added, under the GIL.
  static std::uint64_t added = 0;
  const nb::weakref reference(operation);
  const auto open = []() -> std::unique_ptr<graph::InterpretedWork::Session> {
    return std::make_unique<PythonSession>();
  };
  // Each plan of a program copies its work, and all must share one count of runs.
  const auto call = std::make_shared<OperationCall>(
      OperationCall{PyObjectRef::of(nb::make_tuple(reference, modes, draws, node_count)), reference,
                    takes_stream, &nb::cast<const Modes&>(modes), nb::cast<const DrawWatch*>(draws),
                    nb::cast<const ThreadCounter*>(node_count), added++});
  new (self) PythonWork{graph::InterpretedWork{
      open, [call](auto& session, const Stream& stream) { (*call)(session, stream); }}};
}

}  // namespace

void throw_carried(const nb::python_error& error) {
  // NOLINTNEXTLINE(bugprone-std-exception-baseclass)
  throw PyError{{error.what()}, PyObjectRef::of(nb::borrow(error.value()))};
}

void bind_python_work(nb::module_& module) {
  using namespace nb::literals;
  nb::class_<Modes>(module, "Modes")
      .def(nb::init<decltype(Modes::probes), nb::object, decltype(Modes::set_ups)>());
  nb::class_<DrawWatch>(module, "DrawWatch")
      .def(nb::init<decltype(DrawWatch::ranges), nb::object, nb::object>())
      .def_rw("ranges", &DrawWatch::ranges);
  nb::class_<ThreadCounter>(module, "ThreadCounter").def(nb::init<nb::object, nb::object>());
  nb::class_<PythonWork>(module, "Work")
      .def("__init__", &make_python_work, "operation"_a, "takes_stream"_a, "modes"_a,
           "draws"_a.none(), "node_count"_a.none());
}

}  // namespace headrace::python
