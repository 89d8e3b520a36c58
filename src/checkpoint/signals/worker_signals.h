// What a scheduler's signal does to a data loader's worker. Schedulers signal every process of a
// job, and the training process needs its workers until it has finished its step and saved.
#pragma once

#include <sys/types.h>

#include <span>

namespace headrace {

// Makes this process outlive each of `signals` if `parent` has a handler for it, and then end when
// `parent` ends. A signal that `parent` itself sends, or does not handle, acts as it did before.
//
// Call it once, with the signals blocked, and after the loader has installed its own handlers.
void follow_parent_at_signals(pid_t parent, std::span<const int> signals);

}  // namespace headrace
