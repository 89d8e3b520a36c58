// An audit hook for one thread and a short time. Python cannot remove a hook, and calls each for
// every `id()`. So the one that stays is in C++, and returns at once when it has no use.
#include <utility>

#include "bindings.h"

namespace headrace::python {
namespace {

// This owns its reference. It has no destructor, since a thread ends without the GIL.
thread_local PyObject* audit_hook_of_thread = nullptr;

int forward_audit_event(const char* event, PyObject* arguments, void* /*unused*/) {
  if (audit_hook_of_thread == nullptr) return 0;
  const nb::object hook = nb::borrow(audit_hook_of_thread);  // The call may replace it.
  return nb::steal(PyObject_CallFunction(hook.ptr(), "sO", event, arguments)).is_valid() ? 0 : -1;
}

void set_audit_hook(nb::handle hook) {
  static bool is_added = false;
  if (!is_added && !hook.is_none()) {
    if (PySys_AddAuditHook(&forward_audit_event, nullptr) != 0) throw nb::python_error();
    is_added = true;
  }
  const nb::object old = nb::steal(
      std::exchange(audit_hook_of_thread, hook.is_none() ? nullptr : hook.inc_ref().ptr()));
}

}  // namespace

void bind_audit_hook(nb::module_& module) {
  module.def("set_audit_hook", &set_audit_hook, nb::arg().none());
}

}  // namespace headrace::python
