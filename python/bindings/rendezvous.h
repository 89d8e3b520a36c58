#pragma once

#include <memory>

#include "bindings.h"

namespace headrace::python {

// Wraps an object with `post`, `read` and `network`: see
// headrace/torch/_distributed/_rendezvous.py.
std::shared_ptr<Rendezvous> rendezvous_of(nb::object object);

// GroupOptions::interrupt: lets signal handlers run, and throws what they raise.
void check_signals();

// A timeout, cut to what the clock can add without overflowing.
inline std::chrono::nanoseconds duration_of(double seconds) {
  return duration_cast<std::chrono::nanoseconds>(
      std::chrono::duration<double>(std::min(seconds, 1e9)));
}

}  // namespace headrace::python
