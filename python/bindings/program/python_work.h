// Calls Python from a program's threads.
#pragma once

#include <memory>

#include "../bindings.h"
#include "runtime/unobserved.h"

namespace headrace::python {

// Carries a Python exception through C++. Any thread may destroy it, and it can be raised more than
// once.
struct PyError : ForeignError {
  std::shared_ptr<PyObjectRef> error;
};

// Throws a Python exception as a PyError. It needs the GIL.
[[noreturn]] void throw_carried(const nb::python_error& error);

// Binds `Work`, which holds a `Program::Work` that calls a Python function, and what it is made of.
void bind_python_work(nb::module_& module);
void bind_declared_tensors(nb::module_& module);
void bind_kernel_program(nb::module_& module);
void bind_value_guard(nb::module_& module);

// Returns a recorder that calls the methods of a Python object.
std::shared_ptr<Recorder> recorder_of(nb::object recorder);

struct PythonWork {
  Program::Work work;
};

}  // namespace headrace::python
