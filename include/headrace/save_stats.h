#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>

namespace headrace {

// What one save cost. Make it just before the save, pass it in `SaveOptions`, and read it once the
// save's task has succeeded.
struct SaveStats {
  using Clock = std::chrono::steady_clock;

  // Returns the seconds that have passed since `time`.
  static double since(Clock::time_point time) {
    return std::chrono::duration<double>(Clock::now() - time).count();
  }

  const Clock::time_point start = Clock::now();
  // The size of the files that the manifest lists, from all ranks.
  std::atomic<std::uint64_t> bytes = 0;
  // How much of that an incremental save took from earlier steps, and so did not write.
  std::atomic<std::uint64_t> reused_bytes = 0;
  // The time for which this rank's threads waited in `save` and for its fence.
  std::atomic<double> blocked_seconds = 0;
  // The time from `start` until this rank saw the commit.
  std::atomic<double> seconds = 0;
};

}  // namespace headrace
