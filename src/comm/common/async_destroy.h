// This file destroys vendors' communicators without blocking the caller.
#pragma once

#include <functional>

namespace headrace {

// Runs `destroy`, which releases a communicator, on a thread of its own. A release waits for the
// device, where another communicator's work may be stuck until that one is released too. Releasing
// two in sequence could therefore deadlock.
void destroy_in_background(std::function<void()> destroy) noexcept;

// Registers an exit handler that waits a few seconds for the running destructions, and lets no new
// one start.
void drain_destructions_at_exit();

}  // namespace headrace
