// This file adapts a rendezvous and a network engine that are written in Python. Their methods take
// the GIL, and may be called on any thread.
#include "rendezvous.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <array>
#include <bitset>
#include <exception>
#include <utility>

#include "base/errors.h"
#include "base/process.h"
#include "comm/common/request.h"

namespace headrace::python {
namespace {

using Clock = std::chrono::steady_clock;

constexpr std::size_t dtypes = static_cast<std::size_t>(DType::f4x2) + 1;
constexpr std::size_t reductions = static_cast<std::size_t>(Reduction::bit_xor) + 1;

// Holds the exception that a signal handler raised inside an engine's Python code, until
// `check_signals` throws it.
thread_local std::exception_ptr interruption;

// Runs `work` with the GIL, and converts a RuntimeError, which is how PyTorch's stores and Gloo
// fail, into a device error. On a thread of the program, any other exception is the program's own,
// and propagates unchanged.
template <typename Work>
auto with_gil(const Work& work) {
  const nb::gil_scoped_acquire acquired;
  try {
    return work();
  } catch (const nb::python_error& error) {
    if (!is_our_thread() && !error.matches(PyExc_RuntimeError)) throw;
    const std::string message = nb::str(error.value()).c_str();
    fail(Kind::device, message.substr(0, message.find('\n')));
  }
}

nb::object memory_of(const Side& side) {
  if (side.bytes == 0) return nb::none();
  const nb::object view = nb::steal(PyMemoryView_FromMemory(
      reinterpret_cast<char*>(side.data()), static_cast<Py_ssize_t>(side.bytes), PyBUF_WRITE));
  if (!view.is_valid()) throw nb::python_error();
  return view;
}

class PyEngine final : public Engine {
 public:
  explicit PyEngine(const nb::object& object)
      : hold_(PyObjectRef::of(object)), name_(nb::cast<std::string>(object.attr("name"))) {
    for (std::size_t i = 0; i < dtypes * reductions; ++i) {
      reduces_[i] =
          nb::cast<bool>(object.attr("reduces")(name_of(static_cast<DType>(i / reductions)),
                                                name_of(static_cast<Reduction>(i % reductions))));
    }
  }

  [[nodiscard]] Traits traits() const noexcept override { return {name_}; }
  [[nodiscard]] bool reduces(DType dtype, Reduction reduction) const noexcept override {
    return reduces_[(static_cast<std::size_t>(dtype) * reductions) +
                    static_cast<std::size_t>(reduction)];
  }

  void run(Call& call) override {
    try {
      const auto poll = with_gil([&] { return PyObjectRef::of(start(call)); });
      const auto ask = [&] { return nb::cast<std::optional<int>>(poll->object()()); };
      std::optional<int> peer;
      for (const auto began = Clock::now(); !(peer = with_gil(ask));)
        call.context->keep_waiting(Clock::now() - began);
      call.peer = *peer;
    } catch (const nb::python_error&) {
      interruption = std::current_exception();
      const auto outcome = attempt([&] { call.context->keep_waiting({}); });
      interruption = nullptr;
      std::rethrow_exception(outcome ? outcome : std::current_exception());
    }
  }

  void abort(const std::exception_ptr& /*cause*/) noexcept override {
    // If the abort fails too, the other ranks run into their timeout.
    attempt([this] { with_gil([this] { hold_->object().attr("abort")(); }); });
  }

 private:
  [[nodiscard]] nb::object start(const Call& call) const {
    const auto listed = [](std::span<const std::size_t> shares) {
      return std::vector(shares.begin(), shares.end());
    };
    using namespace nb::literals;
    return hold_->object().attr("start")(
        name_of(call.operation), memory_of(call.in), memory_of(call.out),
        "dtype"_a = name_of(call.dtype), "reduction"_a = name_of(call.reduction),
        "peer"_a = call.peer, "tag"_a = call.tag,
        "shares"_a = nb::make_tuple(listed(call.in.shares), listed(call.out.shares)),
        "timeout"_a = std::chrono::duration<double>(call.context->timeout()).count());
  }

  std::shared_ptr<PyObjectRef> hold_;
  std::string name_;
  std::bitset<dtypes * reductions> reduces_;
};

class PyRendezvous final : public Rendezvous {
 public:
  explicit PyRendezvous(nb::object object) : hold_(PyObjectRef::of(std::move(object))) {}

  void post(const std::string& key, const std::string& value) override {
    with_gil([&] { hold_->object().attr("post")(key, value); });
  }

  std::optional<std::string> read(const std::string& key) override {
    return with_gil(
        [&] { return nb::cast<std::optional<std::string>>(hold_->object().attr("read")(key)); });
  }

  std::unique_ptr<Engine> network(std::span<const int> ranks, const std::string& name) override {
    return with_gil([&] {
      return std::make_unique<PyEngine>(
          hold_->object().attr("network")(std::vector(ranks.begin(), ranks.end()), name));
    });
  }

 private:
  std::shared_ptr<PyObjectRef> hold_;
};

}  // namespace

std::shared_ptr<Rendezvous> rendezvous_of(nb::object object) {
  return std::make_shared<PyRendezvous>(std::move(object));
}

void check_signals() {
  if (interruption) std::rethrow_exception(interruption);
  const nb::gil_scoped_acquire acquired;
  if (PyErr_CheckSignals() != 0) throw nb::python_error();
}

}  // namespace headrace::python
