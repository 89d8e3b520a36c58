// This file connects a group to Python's rendezvous objects, signal handlers and timeouts.
#pragma once

#include <memory>

#include "bindings.h"

namespace headrace::python {

// Wraps a Python object that has the methods `post`, `read` and `network`. See
// headrace/torch/_distributed/_rendezvous.py for an example.
std::shared_ptr<Rendezvous> rendezvous_of(nb::object object);

// Runs Python's signal handlers, and throws what they raise. It serves as GroupOptions::interrupt.
void check_signals();

// Converts a timeout in seconds, and limits it so that adding it to the clock cannot overflow.
inline std::chrono::nanoseconds duration_of(double seconds) {
  return duration_cast<std::chrono::nanoseconds>(
      std::chrono::duration<double>(std::min(seconds, 1e9)));
}

}  // namespace headrace::python
