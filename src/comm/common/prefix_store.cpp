#include "comm/common/prefix_store.h"

#include <algorithm>
#include <thread>

#include "base/errors.h"

namespace headrace {

bool poll_until(std::chrono::nanoseconds timeout, const std::function<bool()>& done) {
  using namespace std::chrono_literals;
  const auto start = std::chrono::steady_clock::now();
  while (!done()) {
    const std::chrono::nanoseconds waited = std::chrono::steady_clock::now() - start;
    if (waited >= timeout) return false;
    std::this_thread::sleep_for(std::clamp<std::chrono::nanoseconds>(waited / 8, 200us, 40ms));
  }
  return true;
}

std::string in_seconds(std::chrono::nanoseconds time) {
  return text(std::chrono::duration<double>(time).count(), " s");
}

}  // namespace headrace
