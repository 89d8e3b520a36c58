#pragma once

#include <functional>

namespace headrace {

// Releases a communicator on a thread of its own. That waits for the device, where another
// communicator's work may be stuck until it is released too, so two must never be released in turn.
void destroy_in_background(std::function<void()> destroy) noexcept;

// From now on, a process that exits gives those under way a few seconds, and begins no more.
void drain_destructions_at_exit();

}  // namespace headrace
