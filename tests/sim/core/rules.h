// What every simulated driver has in common: its settings, its errors, and its count of calls.
#pragma once

#include <cstdint>
#include <exception>
#include <string>
#include <string_view>

namespace headrace::sim {

struct Settings {
  std::uint64_t seed;
  int devices;
  bool maps_host;
  bool pools;
};

const Settings& settings();

// Thrown to end a call. Each vendor's api.cpp turns it into that vendor's code.
struct Refusal : std::exception {
  enum Reason : std::uint8_t {
    invalid_value,
    invalid_handle,
    no_context,
    not_started,
    out_of_memory,
    already_pinned,
    not_pinned,
    not_ready,
    illegal_state,
    capture_unsupported,
    capture_invalidated,
    capture_merge,
    capture_unmatched,
    capture_unjoined,
    capture_isolation,
    capture_implicit,
    captured_event,
    capture_wrong_thread,
    fault,
  };

  explicit Refusal(Reason why) : reason(why) {}

  Reason reason;
};

// Thrown to end a call with a code that only the vendor, or a test, knows.
struct VendorCode : std::exception {
  explicit VendorCode(int value) : code(value) {}

  int code;
};

// Reports a broken rule. The second also ends the call, if the process goes on.
void violation(const std::string& what);
[[noreturn]] void refuse(Refusal::Reason reason, const std::string& what);

// The driver has started: from now on a forked child may not call it.
void forbid_forks();
// For a thread on which the driver calls back.
void forbid_calls_on_this_thread();
// Begins every call. Counts it, and throws if it is the one to fail.
void enter(std::string_view call);

// Never destroyed, since stream threads run until the process ends.
template <typename T>
T& the() {
  static T* const one = new T;
  return *one;
}

}  // namespace headrace::sim
