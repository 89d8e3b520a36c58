#include "checkpoint/signals/worker_signals.h"

#include <fcntl.h>
#include <semaphore.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <charconv>
#include <chrono>
#include <csignal>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <string_view>
#include <system_error>
#include <thread>
#include <tuple>

#include "base/process.h"
#include "checkpoint/signals/signals.h"

namespace headrace {
namespace {

constexpr std::chrono::milliseconds parent_poll_interval{100};

// All of this is written before the handler is installed.
struct LoaderWorker {
  pid_t pid = 0;
  pid_t parent = 0;
  std::array<char, 32> parent_status_path{};
  std::array<struct sigaction, NSIG> previous{};
  sigset_t early{};   // The signals that arrived while the worker was starting.
  sem_t signalled{};  // This is posted for each signal that the worker outlives.
} loader_worker;

// Reads the parent's entry in /proc. It is safe in a signal handler. What cannot be read counts as
// a parent that runs and handles every signal, since that loses no work.
class ParentStatus {
 public:
  ParentStatus() {
    const int file = open(loader_worker.parent_status_path.data(), O_RDONLY | O_CLOEXEC);
    if (file < 0) return;
    const ssize_t size = read(file, buffer_.data(), buffer_.size());
    if (size > 0) text_ = {buffer_.data(), static_cast<std::size_t>(size)};
    std::ignore = close(file);  // Closing a file that was only read cannot lose data.
  }

  [[nodiscard]] bool has_ended() const {
    return field("\nState:\t").starts_with('Z') ||
           (kill(loader_worker.parent, 0) != 0 && errno == ESRCH);
  }

  [[nodiscard]] bool handles(int number) const {
    const std::string_view digits = field("\nSigCgt:\t");
    std::uint64_t mask = ~std::uint64_t{0};
    std::from_chars(digits.begin(), digits.end(), mask, 16);
    return ((mask >> static_cast<unsigned>(number - 1)) & 1U) != 0;
  }

 private:
  [[nodiscard]] std::string_view field(std::string_view name) const {
    const std::size_t at = text_.find(name);
    return at == std::string_view::npos ? "" : text_.substr(at + name.size());
  }

  std::array<char, 4096> buffer_{};
  std::string_view text_;
};

bool worker_outlives(int number, pid_t sender) {
  // A process that the worker has forked is not protected.
  if (getpid() != loader_worker.pid) return false;
  if (sender == loader_worker.parent || sender == loader_worker.pid) return false;
  // The parent may have dealt with an early signal, and removed its handler, a while ago.
  return sigismember(&loader_worker.early, number) == 1 || ParentStatus().handles(number);
}

void on_worker_signal(int number, siginfo_t* info, void* context) {
  const int saved_errno = errno;
  const struct sigaction& previous = loader_worker.previous[static_cast<std::size_t>(number)];
  // None of these calls can fail: the signal is valid, and the semaphore far from its limit.
  if (worker_outlives(number, info->si_pid)) {
    sigdelset(&loader_worker.early, number);
    sem_post(&loader_worker.signalled);
  } else if (previous.sa_handler == SIG_DFL) {
    sigaction(number, &previous, nullptr);
    std::ignore = raise(number);
  } else {
    call_signal_handler(previous, number, info, context);
  }
  errno = saved_errno;
}

// The loaders' own checks for a dead parent miss a worker that is busy, or that a fork server made.
void end_with_parent() {
  while (sem_wait(&loader_worker.signalled) != 0) {
  }
  while (!ParentStatus().has_ended()) std::this_thread::sleep_for(parent_poll_interval);
  std::_Exit(EXIT_FAILURE);
}

void check_worker_call(int result, const char* call) {
  if (result < 0) throw std::system_error(errno, std::generic_category(), call);
}

}  // namespace

void follow_parent_at_signals(pid_t parent, std::span<const int> signals) {
  // A forked worker has inherited the handlers of its parent.
  restore_signal_handlers();
  loader_worker.pid = getpid();
  loader_worker.parent = parent;
  auto& path = loader_worker.parent_status_path;
  check_worker_call(std::snprintf(path.data(), path.size(), "/proc/%d/status", parent), "snprintf");
  check_worker_call(sigpending(&loader_worker.early), "sigpending");
  check_worker_call(sem_init(&loader_worker.signalled, 0, 0), "sem_init");
  start_thread("headrace-parent", end_with_parent).detach();

  struct sigaction ours{};
  ours.sa_sigaction = on_worker_signal;
  ours.sa_flags = SA_SIGINFO | SA_RESTART;
  for (const int number : signals) {
    struct sigaction& previous = loader_worker.previous.at(static_cast<std::size_t>(number));
    check_worker_call(sigaction(number, nullptr, &previous), "sigaction");
    // A child process would not inherit the ignoring of a signal that we handle.
    if (previous.sa_handler == SIG_IGN) continue;
    check_worker_call(sigaction(number, &ours, nullptr), "sigaction");
  }
}

}  // namespace headrace
