#include "checkpoint/signals/signals.h"

#include <dlfcn.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cerrno>
#include <iostream>
#include <mutex>
#include <system_error>
#include <tuple>

#include "base/errors.h"
#include "headrace/checkpointer.h"

namespace headrace {
namespace {

// The handler can take no lock, so all that it reads is atomic, or is written before it is
// installed.
struct SignalState {
  struct sigaction previous{};  // The action that our handler replaced.
  std::atomic<bool> fatal = true;
  std::atomic<int> listeners = 0;
  std::atomic<bool> arrived = false;
  std::atomic<bool> reported = false;
  // This is set while `previous` runs, because that may call our handler.
  std::atomic<bool> forwarding = false;
};

std::array<SignalState, NSIG> signal_states;
std::atomic<int> termination_delays = 0;
std::atomic<pid_t> handling_process = 0;
std::atomic<const void*> interpreter_binary = nullptr;

SignalState& state_of_signal(int number) { return signal_states[static_cast<std::size_t>(number)]; }

struct sigaction current_action(int number) {
  struct sigaction action{};
  if (sigaction(number, nullptr, &action) != 0) {
    throw std::system_error(errno, std::generic_category(), "sigaction");
  }
  return action;
}

// Puts back the action that we replaced. It is forgotten, because it may itself call our handler.
void restore_previous(int number) {
  SignalState& state = state_of_signal(number);
  // The same call gave us this action, so it cannot be refused.
  std::ignore = sigaction(number, &state.previous, nullptr);
  state.previous = {};
  state.fatal = true;
}

bool is_unreported(const SignalState& state) {
  return state.arrived && state.fatal && !state.reported;
}

bool is_undelivered(const SignalState& state) {
  return state.arrived && state.fatal && state.listeners == 0;
}

// Ends the process if a fatal signal has arrived and nothing postpones it any longer.
void deliver_if_due(int number) {
  SignalState& state = state_of_signal(number);
  if (termination_delays > 0 || !is_undelivered(state) || !state.arrived.exchange(false)) return;
  restore_previous(number);
  // Unlike raise, this works on our own threads, which block signals. It cannot be refused.
  std::ignore = kill(getpid(), number);
}

void on_signal(int number, siginfo_t* info, void* context) {
  const int saved_errno = errno;
  SignalState& state = state_of_signal(number);
  if (getpid() != handling_process) {
    restore_previous(number);
    std::ignore = raise(number);
  } else if (state.fatal) {
    state.arrived = true;
    deliver_if_due(number);
  } else {
    if (state.listeners > 0) state.arrived = true;
    if (!state.forwarding.exchange(true)) {
      call_signal_handler(state.previous, number, info, context);
      state.forwarding = false;
    }
  }
  errno = saved_errno;
}

bool is_our_action(const struct sigaction& action) { return action.sa_sigaction == on_signal; }

const void* binary_holding(const void* address) {
  Dl_info found{};
  return dladdr(address, &found) != 0 ? found.dli_fbase : nullptr;
}

// Crash reporters, such as glog's in Paddle, print a stack and then end the process. Without an
// interpreter to go by, they are known by handling SIGABRT with the same function.
bool is_fatal(const struct sigaction& action) {
  if (action.sa_handler == SIG_DFL) return true;
  if (action.sa_handler == SIG_IGN) return false;
  if (interpreter_binary == nullptr) return action.sa_handler == current_action(SIGABRT).sa_handler;
  return binary_holding(reinterpret_cast<const void*>(action.sa_handler)) != interpreter_binary;
}

void install_handler(int number) {
  const struct sigaction current = current_action(number);
  if (is_our_action(current)) return;
  SignalState& state = state_of_signal(number);
  const bool fatal = is_fatal(current);
  // The program has its own handler, and decides when to end.
  if (!fatal && state.listeners == 0) return;
  state.previous = current;
  state.fatal = fatal;
  struct sigaction ours{};
  ours.sa_sigaction = on_signal;
  ours.sa_flags = SA_SIGINFO | SA_RESTART | SA_ONSTACK;
  if (sigaction(number, &ours, nullptr) != 0) {
    throw std::system_error(errno, std::generic_category(), "sigaction");
  }
}

void restore_if_unused(int number) {
  const SignalState& state = state_of_signal(number);
  if (state.listeners > 0 || (state.fatal && termination_delays > 0)) return;
  struct sigaction current{};
  // The C library refuses the signals that it reserves, and we never handle those.
  if (sigaction(number, nullptr, &current) == 0 && is_our_action(current)) restore_previous(number);
}

struct SignalMutex : std::mutex {};

// Orders all changes to handlers. A forked child first drops the counts of its parent.
std::unique_lock<std::mutex> lock_signal_states() {
  std::unique_lock<std::mutex> lock(per_process<SignalMutex>());
  if (handling_process != getpid()) {
    termination_delays = 0;
    for (int number = 1; number < NSIG; ++number) {
      SignalState& state = state_of_signal(number);
      state.listeners = 0;
      state.arrived = state.reported = state.forwarding = false;
      restore_if_unused(number);
    }
    handling_process = getpid();
  }
  return lock;
}

void validate_signal(int number) {
  constexpr std::array unfit{SIGKILL, SIGSTOP, SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGABRT, SIGCHLD};
  struct sigaction action{};
  if (sigaction(number, nullptr, &action) != 0 || std::ranges::count(unfit, number) != 0) {
    fail(Kind::invalid, "signal ", number,
         " cannot ask a job to stop; choose one that a scheduler sends and a process may catch, "
         "such as SIGTERM or SIGUSR1");
  }
}

}  // namespace

SignalListener::SignalListener(std::vector<int> signals) : signals_(std::move(signals)) {
  std::ranges::for_each(signals_, validate_signal);
  const auto lock = lock_signal_states();
  for (const int number : signals_) {
    ++state_of_signal(number).listeners;
    install_handler(number);
  }
}

SignalListener::~SignalListener() {
  const auto is_owed = [](int number) {
    const SignalState& state = state_of_signal(number);
    return is_unreported(state) && state.listeners == 1;
  };
  // The check at exit does not run in a process that a signal ends.
  if (std::ranges::any_of(signals_, is_owed)) finish_saves();

  const auto lock = lock_signal_states();
  for (const int number : signals_) {
    SignalState& state = state_of_signal(number);
    if (state.listeners == 1 && (state.reported.exchange(false) || !state.fatal)) {
      state.arrived = false;
    }
    --state.listeners;
    deliver_if_due(number);
    restore_if_unused(number);
  }
}

bool SignalListener::received() const noexcept {
  return std::ranges::any_of(signals_,
                             [](int number) { return state_of_signal(number).arrived.load(); });
}

void SignalListener::mark_reported() const noexcept {
  for (const int number : signals_) state_of_signal(number).reported = true;
}

TerminationDelay::TerminationDelay() {
  const auto lock = lock_signal_states();
  if (std::ranges::any_of(signal_states, is_undelivered)) return;
  install_handler(SIGTERM);
  ++termination_delays;
  counted_ = true;
}

TerminationDelay::~TerminationDelay() {
  if (!counted_ || owner_process_.inherited()) return;
  if (std::ranges::any_of(signal_states, is_undelivered) && save_.unreported_failure()) {
    try {
      save_.wait();
    } catch (const std::exception& error) {
      std::cerr << "headrace: a save failed: " << error.what() << '\n';
    }
  }
  const auto lock = lock_signal_states();
  --termination_delays;
  for (int number = 1; number < NSIG; ++number) deliver_if_due(number);
}

bool has_unreported_signal() noexcept {
  return handling_process == getpid() && std::ranges::any_of(signal_states, is_unreported);
}

void reinstall_signal_handlers() {
  const auto lock = lock_signal_states();
  for (int number = 1; number < NSIG; ++number) {
    if (state_of_signal(number).listeners > 0) install_handler(number);
  }
}

void restore_signal_handlers() {
  const auto lock = lock_signal_states();
  restore_if_unused(SIGTERM);
}

void set_interpreter_address(const void* address) { interpreter_binary = binary_holding(address); }

void call_signal_handler(const struct sigaction& action, int number, siginfo_t* info,
                         void* context) {
  if (action.sa_handler == SIG_DFL || action.sa_handler == SIG_IGN) return;
  if ((action.sa_flags & SA_SIGINFO) != 0) {
    action.sa_sigaction(number, info, context);
  } else {
    action.sa_handler(number);
  }
}

}  // namespace headrace
