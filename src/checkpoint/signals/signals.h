// What a scheduler's signal does to a process that saves checkpoints.
//
// A signal is fatal if the process would end of it without us: its action is the default one, or a
// crash reporter's handler. We postpone a fatal signal while a SignalListener or a TerminationDelay
// exists, and deliver it when the last of them goes, unless a listener has reported it. Any other
// handler runs at once. A forked child behaves as if we had installed nothing.
#pragma once

#include <csignal>
#include <utility>
#include <vector>

#include "base/process.h"
#include "headrace/task.h"

namespace headrace {

// Records the arrival of some signals, for a program that asks between its steps.
class SignalListener {
 public:
  // Throws for a signal that cannot be caught or postponed.
  explicit SignalListener(std::vector<int> signals);
  SignalListener(const SignalListener&) = delete;
  SignalListener& operator=(const SignalListener&) = delete;
  // May end the process, by delivering a signal that was never reported.
  ~SignalListener();

  // Returns whether one of the signals has arrived.
  [[nodiscard]] bool received() const noexcept;
  // Notes that the program has been told to stop, so that these signals need no delivery.
  void mark_reported() const noexcept;

 private:
  std::vector<int> signals_;
};

// Keeps a fatal SIGTERM from ending the process in the middle of a save. A delay that begins after
// the signal has no effect, so a loop of saves cannot keep the process alive.
class TerminationDelay {
 public:
  TerminationDelay();
  TerminationDelay(const TerminationDelay&) = delete;
  TerminationDelay& operator=(const TerminationDelay&) = delete;
  // May end the process, by delivering the signal.
  ~TerminationDelay();

  // If the signal has arrived, a failure of `save` that nobody has seen is printed first.
  void report_failure_of(Task save) noexcept { save_ = std::move(save); }

 private:
  const OwnerProcess owner_process_;
  bool counted_ = false;
  Task save_;
};

// Returns whether a fatal signal has arrived that no listener has reported.
[[nodiscard]] bool has_unreported_signal() noexcept;

// Installs our handler again for each signal with a listener, if another library has replaced it.
void reinstall_signal_handlers();

// Reinstalls the handler that SIGTERM had before, unless a listener or a delay still needs ours. In
// a forked child it does so for every signal.
void restore_signal_handlers();

// Treats every handler as a crash reporter's, except those in the binary that holds `address`. An
// interpreter passes one of its own functions, because all of the program's handlers run through
// the interpreter.
void set_interpreter_address(const void* address);

// Calls the handler of `action`, if it has one. It is safe in a signal handler.
void call_signal_handler(const struct sigaction& action, int number, siginfo_t* info,
                         void* context);

}  // namespace headrace
