#include "base/process.h"

#include <pthread.h>
#include <sched.h>

#include <algorithm>
#include <csignal>
#include <mutex>
#include <system_error>
#include <tuple>
#include <utility>
#include <vector>

namespace headrace {
namespace {

std::atomic<std::uint64_t> forks = 0;
thread_local bool on_our_thread = false;

void check(int code, const char* call) {
  if (code != 0) throw std::system_error(code, std::generic_category(), call);
}

class BlockedSignals {
 public:
  BlockedSignals() {
    sigset_t blocked;
    sigfillset(&blocked);
    for (const int fault : {SIGSEGV, SIGBUS, SIGFPE, SIGILL}) sigdelset(&blocked, fault);
    check(pthread_sigmask(SIG_SETMASK, &blocked, &before_), "pthread_sigmask");
  }
  BlockedSignals(const BlockedSignals&) = delete;
  BlockedSignals& operator=(const BlockedSignals&) = delete;
  ~BlockedSignals() { pthread_sigmask(SIG_SETMASK, &before_, nullptr); }

 private:
  sigset_t before_{};
};

}  // namespace

OwnerProcess::OwnerProcess() : generation_(forks.load(std::memory_order_relaxed)) {
  static const int status = pthread_atfork(nullptr, nullptr, [] { ++forks; });
  check(status, "pthread_atfork");
}

bool OwnerProcess::inherited() const noexcept {
  return generation_ != forks.load(std::memory_order_relaxed);
}

std::thread start_thread(const char* name, std::function<void()> body) {
  const BlockedSignals inherited_by_the_thread;
  return std::thread([name, body = std::move(body)] {
    std::ignore = pthread_setname_np(pthread_self(), name);  // The name is only for debuggers.
    on_our_thread = true;
    body();
  });
}

bool is_our_thread() noexcept { return on_our_thread; }

void abandon(std::shared_ptr<const void> object) {
  struct Abandoned {
    std::mutex mutex;
    std::vector<std::shared_ptr<const void>> objects;
  };
  auto& abandoned = per_process<Abandoned>();
  const std::scoped_lock lock(abandoned.mutex);
  abandoned.objects.push_back(std::move(object));
}

void finish_thread(std::thread& thread) noexcept {
  if (!thread.joinable()) return;
  if (on_our_thread) {
    thread.detach();
  } else {
    thread.join();
  }
}

unsigned usable_cores() noexcept {
  cpu_set_t cores;
  // The call fails if the machine has more cores than the set holds.
  if (sched_getaffinity(0, sizeof cores, &cores) != 0) {
    return std::max(1U, std::thread::hardware_concurrency());
  }
  return static_cast<unsigned>(CPU_COUNT(&cores));
}

}  // namespace headrace
