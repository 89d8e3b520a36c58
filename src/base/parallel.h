// Spreads one short job over the calling thread and the process's helper threads.
#pragma once

#include <cstddef>
#include <functional>

namespace headrace {

// Calls `work` once with each index below `count`, on at most `threads` threads, and returns when
// all the calls have. The caller takes part, so the job never waits for a helper to wake. `work`
// must not throw.
void run_in_parallel(std::size_t count, unsigned threads,
                     const std::function<void(std::size_t)>& work);

// Lends the calling thread to such jobs until `done` returns true, or until none has wanted help
// for a short while. A thread that is waiting for a job is a helper that need not be woken.
void help_until(const std::function<bool()>& done);

}  // namespace headrace
