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

class Releases {
 public:
  // False if the process is exiting, when it is too late to call the vendor.
  bool begin() {
    const std::scoped_lock lock(mutex_);
    if (!exiting_) ++under_way_;
    return !exiting_;
  }

  void end() {
    const std::scoped_lock lock(mutex_);
    if (--under_way_ == 0) none_left_.notify_all();
  }

  void drain() {
    std::unique_lock lock(mutex_);
    exiting_ = true;
    none_left_.wait_for(lock, grace_at_exit, [this] { return under_way_ == 0; });
  }

 private:
  std::mutex mutex_;
  std::condition_variable none_left_;
  int under_way_ = 0;
  bool exiting_ = false;
};

}  // namespace

void drain_releases_at_exit() {
  // Handlers run in reverse order, so this one goes before those that the library has by now.
  static const int refused = std::atexit([] { per_process<Releases>().drain(); });
  if (refused != 0) fail(Kind::memory, "there is no room for a handler at exit");
}

void release_in_background(std::function<void()> release) noexcept {
  auto& releases = per_process<Releases>();
  if (!releases.begin()) return;
  const auto counted = [&releases, release = std::move(release)] {
    release();
    releases.end();
  };
  if (attempt([&] { start_thread("hr-release", counted).detach(); })) counted();
}

}  // namespace headrace
