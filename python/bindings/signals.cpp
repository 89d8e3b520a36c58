#include "checkpoint/signals/signals.h"

#include <nanobind/stl/vector.h>

#include "bindings.h"
#include "checkpoint/signals/worker_signals.h"

namespace headrace::python {

void bind_signals(nb::module_& module) {
  set_interpreter_address(reinterpret_cast<const void*>(&PyOS_setsig));

  module.def("has_unreported_signal", &has_unreported_signal);
  module.def("reinstall_signal_handlers", &reinstall_signal_handlers);
  module.def("follow_parent_at_signals", [](pid_t parent, const std::vector<int>& signals) {
    follow_parent_at_signals(parent, signals);
  });
}

}  // namespace headrace::python
