#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string_view.h>

#include "bindings.h"
#include "trace/timeline.h"

namespace headrace::python {

void bind_trace(nb::module_& module) {
  using namespace nb::literals;
  using timeline::Clock;

  nb::class_<Trace>(module, "Trace")
      .def(nb::init<const std::filesystem::path&, std::optional<int>>(), "path"_a, "rank"_a.none(),
           WithoutGil())
      .def_prop_ro("path", &Trace::path)
      .def("close", &Trace::close, WithoutGil());

  module.def("begin_span",
             [] { return timeline::is_on() ? Clock::now().time_since_epoch().count() : 0; });
  module.def("end_span", [](std::string_view name, Clock::rep begin, bool failed) {
    if (begin == 0) return;
    timeline::note({{}, name, Clock::time_point(Clock::duration(begin)), Clock::now(), 0, failed});
  });
}

}  // namespace headrace::python
