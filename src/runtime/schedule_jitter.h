#pragma once

#include <memory>
#include <random>
#include <string>

namespace headrace {

// For tests: seeded pauses, so that work with no order between it runs in a different one for each
// seed. For one thread at a time.
class ScheduleJitter {
 public:
  // Null unless HEADRACE_REORDER holds a seed. Each has a sequence of its own.
  static std::unique_ptr<ScheduleJitter> from_environment();
  explicit ScheduleJitter(const std::string& seed) : random_(std::hash<std::string>()(seed)) {}

  // Half of the calls return at once, and the rest after up to two milliseconds, evenly in scale.
  void sleep();

 private:
  std::mt19937_64 random_;
};

}  // namespace headrace
