// This file prints a notice when a rank has waited long for other ranks.
#pragma once

#include <chrono>
#include <span>
#include <string>
#include <string_view>

#include "comm/common/members.h"

namespace headrace {

// Returns how long a rank waits before it prints a notice. That is HEADRACE_WAIT_NOTICE, or 15 s by
// default.
std::chrono::nanoseconds wait_notice_delay();

// Announces one long wait on standard error. The first notice is due after the delay above, and
// each further one when the wait has become four times as long.
class WaitNotice {
 public:
  // Returns true once for each notice.
  bool is_due(std::chrono::nanoseconds waited);

  // Prints that this rank is waiting for `absent`, which is empty if those ranks are unknown. If
  // the thread has a WaitContext, that replaces `call` and `explanation`. Nothing is printed if
  // another wait of this process has just named the same ranks, unless the WaitContext names a new
  // call.
  void print(const Members& members, std::span<const int> absent, std::string_view call,
             std::chrono::nanoseconds timeout, std::string_view explanation = {}) const;

 private:
  std::chrono::nanoseconds waited_{};  // This is when the latest notice was due.
};

}  // namespace headrace
