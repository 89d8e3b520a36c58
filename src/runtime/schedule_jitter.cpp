#include "runtime/schedule_jitter.h"

#include <atomic>
#include <chrono>
#include <cstdlib>
#include <thread>

#include "base/errors.h"

namespace headrace {

std::unique_ptr<ScheduleJitter> ScheduleJitter::from_environment() {
  static std::atomic<unsigned> made = 0;
  const char* seed = std::getenv("HEADRACE_REORDER");
  if (seed == nullptr || *seed == '\0') return nullptr;
  return std::make_unique<ScheduleJitter>(text(seed, "/", made++));
}

void ScheduleJitter::sleep() {
  const auto draw = random_();
  if (draw % 2 == 0) std::this_thread::sleep_for(std::chrono::microseconds(16 << (draw / 2 % 8)));
}

}  // namespace headrace
