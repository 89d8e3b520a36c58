#include "runtime/schedule_jitter.h"

#include <atomic>
#include <chrono>
#include <cstdlib>
#include <thread>

#include "base/errors.h"

namespace headrace {
namespace {

const char* reorder_seed() noexcept {
  const char* seed = std::getenv("HEADRACE_REORDER");
  return seed != nullptr && *seed != '\0' ? seed : nullptr;
}

}  // namespace

bool ScheduleJitter::is_on() noexcept {
  static const bool on = reorder_seed() != nullptr;
  return on;
}

std::unique_ptr<ScheduleJitter> ScheduleJitter::from_environment() {
  static std::atomic<unsigned> made = 0;
  const char* seed = reorder_seed();
  if (seed == nullptr) return nullptr;
  return std::make_unique<ScheduleJitter>(text(seed, "/", made++));
}

void ScheduleJitter::sleep() {
  const auto draw = random_();
  if (draw % 2 == 0) std::this_thread::sleep_for(std::chrono::microseconds(16 << (draw / 2 % 8)));
}

}  // namespace headrace
