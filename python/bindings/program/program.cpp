#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <cstdint>
#include <optional>
#include <string>
#include <utility>

#include "../bindings.h"
#include "python_work.h"
#include "runtime/operation_scope.h"

namespace headrace::python {
namespace {

// Calls Python with the GIL held, and turns a Python exception into a PyError.
template <typename Call>
void in_python(const Call& call) {
  const nb::gil_scoped_acquire acquired;
  try {
    call();
  } catch (const nb::python_error& error) {
    throw_carried(error);
  }
}

std::uintptr_t handle_of(const Stream& stream) {
  return reinterpret_cast<std::uintptr_t>(stream.handle());
}

nb::object callable_of(const std::function<void()>& function) {
  return nb::cpp_function([&function] { function(); }, WithoutGil());
}

// Forwards each call to a framework adapter's recorder, which is a Python object.
class FrameworkRecorder final : public Recorder {
 public:
  explicit FrameworkRecorder(nb::object recorder)
      : recorder_(PyObjectRef::of(std::move(recorder))) {}

  void rehearse(const std::function<void()>& run) override {
    in_python([&] { recorder_->object().attr("rehearse")(callable_of(run)); });
  }
  void record(const Stream& stream, const std::function<void()>& issue) override {
    in_python([&] { recorder_->object().attr("record")(handle_of(stream), callable_of(issue)); });
  }
  void launch(const Stream& stream) override {
    in_python([&] { recorder_->object().attr("launch")(handle_of(stream)); });
  }

 private:
  std::shared_ptr<PyObjectRef> recorder_;
};

std::vector<Tensor> taken(Views& views) { return views.take(PyObjectRef::of(views.owners)); }

std::vector<Resource> resources_at(const std::vector<std::uintptr_t>& addresses) {
  std::vector<Resource> resources(addresses.size());
  std::ranges::transform(addresses, resources.begin(),
                         [](std::uintptr_t each) { return reinterpret_cast<Resource>(each); });
  return resources;
}

template <typename Start>
PyTask started(std::vector<Stream> follows, nb::object holds, const Start& start) {
  PyObjectRef::drop_released();
  const RunOptions options{.never_inline = true,
                           .follows = std::move(follows),
                           .holds = PyObjectRef::of(std::move(holds))};
  const nb::gil_scoped_release released;
  return {start(options)};
}

void bind_building(nb::class_<Program>& program) {
  program.def(nb::init<Device, std::size_t>())
      .def("add", [](Program& self, const PythonWork& python,
                     const Declaration& declaration) { return self.add(python.work, declaration); })
      .def("copy", [](Program& self, Views& dst, Views& src,
                      const Declaration& more) { return self.copy(taken(dst), taken(src), more); })
      .def("concat",
           [](Program& self, Views& out, Views& pieces, const Declaration& more, int axis) {
             return self.concat(taken(pieces), axis, taken(out).at(0), more);
           })
      .def("split",
           [](Program& self, Views& outs, Views& whole, const Declaration& more, int axis) {
             return self.split(taken(whole).at(0), taken(outs), axis, more);
           });
}

}  // namespace

std::shared_ptr<Recorder> recorder_of(nb::object recorder) {
  return std::make_shared<FrameworkRecorder>(std::move(recorder));
}

void bind_program(nb::module_& module) {
  using namespace nb::literals;
  nb::register_exception_translator([](const std::exception_ptr& thrown, void*) {
    try {
      std::rethrow_exception(thrown);
    } catch (const PyError& raised) {
      const nb::object& error = raised.error->object();
      PyErr_SetObject(error.type().ptr(), error.ptr());
    }
  });

  bind_python_work(module);
  bind_declared_tensors(module);
  bind_kernel_program(module);
  bind_value_guard(module);

  using Addresses = std::vector<std::uintptr_t>;
  nb::class_<Declaration>(module, "Declaration")
      .def(
          "__init__",
          [](Declaration* self, Views& reads, Views& writes, std::vector<OpIndex> after,
             const Addresses& uses, const Addresses& avoids, std::optional<Stream> stream,
             int priority, std::string name) {
            new (self) Declaration{taken(reads),       taken(writes),        std::move(after),
                                   resources_at(uses), resources_at(avoids), std::move(stream),
                                   priority,           std::move(name)};
          },
          "reads"_a, "writes"_a, "after"_a, "uses"_a, "avoids"_a, "stream"_a.none(), "priority"_a,
          "name"_a);

  nb::class_<Graph>(module, "Graph")
      .def("replay", [](const Graph& self, std::vector<Stream> follows, nb::object holds) {
        return started(std::move(follows), std::move(holds),
                       [&](const RunOptions& options) { return self.replay(options); });
      });

  nb::class_<Program> program(module, "Program");
  bind_building(program);
  program
      .def("run",
           [](Program& self, std::vector<Stream> follows, nb::object holds) {
             return started(std::move(follows), std::move(holds),
                            [&](const RunOptions& options) { return self.run(options); });
           })
      .def(
          "capture",
          [](Program& self, std::vector<Stream> follows, nb::object recorder) {
            PyObjectRef::drop_released();
            const auto wrapped = recorder.is_none() ? nullptr : recorder_of(std::move(recorder));
            const nb::gil_scoped_release released;
            return self.capture({.follows = std::move(follows)}, wrapped);
          },
          "follows"_a, "recorder"_a.none())
      .def("graphviz", &Program::graphviz);

  module.def("note_use",
             [](std::uintptr_t resource, std::string_view what, std::string_view remedy) {
               note_use(reinterpret_cast<Resource>(resource), what, remedy);
             });
  module.def("refuse_inside_operation", &refuse_inside_operation);
}

}  // namespace headrace::python
