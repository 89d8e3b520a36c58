// A pin exempts a step from retention. It is an empty file in the step's folder, so it moves with
// the step, and a process that does not hold the directory's lock may set it.
#pragma once

#include "storage/storage.h"

namespace headrace {

inline constexpr const char* pin_name = ".headrace-pin";

bool has_pin(const Path& folder);

// These are durable when they return, and may run in several processes at once. `add_pin` returns
// false if the folder has gone.
[[nodiscard]] bool add_pin(const Path& folder);
void remove_pin(const Path& folder);

}  // namespace headrace
