// Binds the planners of src/offload, and the copy that their clients launch.
#pragma once

#include "../bindings.h"

namespace headrace::python {

void bind_offload(nb::module_& module);

}  // namespace headrace::python
