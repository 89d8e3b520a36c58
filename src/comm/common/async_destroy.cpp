#include "comm/common/async_destroy.h"

#include <chrono>
#include <condition_variable>
#include <cstdlib>
#include <mutex>
#include <utility>

#include "base/errors.h"
#include "base/process.h"

namespace headrace {
namespace {

constexpr std::chrono::seconds grace_at_exit{5};

class PendingDestructions {
 public:
  // Counts a new destruction. It returns false if the process is exiting, when it is too late to
  // call the vendor's library.
  bool begin() {
    const std::scoped_lock lock(mutex_);
    if (!exiting_) ++running_;
    return !exiting_;
  }

  void end() {
    const std::scoped_lock lock(mutex_);
    if (--running_ == 0) none_left_.notify_all();
  }

  void drain() {
    std::unique_lock lock(mutex_);
    exiting_ = true;
    none_left_.wait_for(lock, grace_at_exit, [this] { return running_ == 0; });
  }

 private:
  std::mutex mutex_;
  std::condition_variable none_left_;
  int running_ = 0;
  bool exiting_ = false;
};

}  // namespace

void drain_destructions_at_exit() {
  // Exit handlers run in reverse order, so this one runs before those that the vendor's library has
  // registered so far.
  static const int refused = std::atexit([] { per_process<PendingDestructions>().drain(); });
  if (refused != 0) fail(Kind::memory, "cannot register the exit handler for communicators");
}

void destroy_in_background(std::function<void()> destroy) noexcept {
  auto& pending = per_process<PendingDestructions>();
  if (!pending.begin()) return;
  const auto counted = [&pending, destroy = std::move(destroy)] {
    destroy();
    pending.end();
  };
  if (attempt([&] { start_thread("hr-release", counted).detach(); })) counted();
}

}  // namespace headrace
