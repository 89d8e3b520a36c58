#pragma once

#include <chrono>
#include <span>
#include <string>
#include <string_view>

#include "comm/common/members.h"

namespace headrace {

// How long a wait for another rank lasts before it is announced: 15 s, or HEADRACE_WAIT_NOTICE.
std::chrono::nanoseconds wait_notice_delay();

// Announces one long wait on standard error. The first notice is due after the delay above, and
// each further one when the wait has become four times as long.
class WaitNotice {
 public:
  // Returns true once for each notice.
  bool is_due(std::chrono::nanoseconds waited);

  // Says that this rank is waiting for `absent`, which is empty if they are not known. The thread's
  // WaitContext, if it has one, replaces `call` and `explanation`. It prints nothing if another
  // wait of this process has just named the same ranks, unless its context adds the user's call.
  void print(const Members& members, std::span<const int> absent, std::string_view call,
             std::chrono::nanoseconds timeout, std::string_view explanation = {}) const;

 private:
  std::chrono::nanoseconds waited_{};  // when the latest notice was due
};

}  // namespace headrace
