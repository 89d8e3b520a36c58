// Random delays with which tests expose missing dependencies.
#pragma once

#include <memory>
#include <random>
#include <string>

namespace headrace {

// Inserts seeded pauses, so that unordered work runs in a different order for each seed. This class
// is not thread-safe.
class ScheduleJitter {
 public:
  // Returns true if HEADRACE_REORDER held a seed when this was first called.
  static bool is_on() noexcept;
  // Returns an instance with its own random sequence, or null unless HEADRACE_REORDER holds a seed.
  static std::unique_ptr<ScheduleJitter> from_environment();
  explicit ScheduleJitter(const std::string& seed) : random_(std::hash<std::string>()(seed)) {}

  // Returns at once in half of the calls, and otherwise sleeps for a log-uniform time of up to two
  // milliseconds.
  void sleep();

 private:
  std::mt19937_64 random_;
};

}  // namespace headrace
