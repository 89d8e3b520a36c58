#include "comm/common/wait_notice.h"

#include <algorithm>
#include <cstdlib>
#include <iostream>
#include <map>
#include <mutex>

#include "base/errors.h"
#include "base/process.h"
#include "base/wait_context.h"
#include "comm/common/prefix_store.h"

namespace headrace {
namespace {

constexpr int notice_backoff = 4;
// A notice describes a longer timeout as no timeout.
constexpr std::chrono::days longest_timeout_shown{365};

struct NoticeDelay {
  NoticeDelay() {
    const char* setting = std::getenv("HEADRACE_WAIT_NOTICE");
    const std::chrono::duration<double> given(setting != nullptr ? std::strtod(setting, nullptr)
                                                                 : 0);
    if (given >= std::chrono::milliseconds(1)) {
      value = duration_cast<std::chrono::nanoseconds>(
          std::min<std::chrono::duration<double>>(given, longest_timeout_shown));
    }
  }

  std::chrono::nanoseconds value = std::chrono::seconds(15);
};

class RecentNotices {
 public:
  // Returns false if a notice about `subject` was admitted less than the delay ago.
  bool admit(const std::string& subject) {
    const auto now = std::chrono::steady_clock::now();
    const std::scoped_lock lock(mutex_);
    std::erase_if(times_,
                  [&](const auto& each) { return now - each.second >= wait_notice_delay(); });
    return times_.emplace(subject, now).second;
  }

 private:
  std::mutex mutex_;
  std::map<std::string, std::chrono::steady_clock::time_point> times_;
};

}  // namespace

std::chrono::nanoseconds wait_notice_delay() { return per_process<NoticeDelay>().value; }

bool WaitNotice::is_due(std::chrono::nanoseconds waited) {
  const auto due = waited_.count() == 0 ? wait_notice_delay() : waited_ * notice_backoff;
  if (waited < due) return false;
  waited_ = due;
  return true;
}

void WaitNotice::print(const Members& members, std::span<const int> absent, std::string_view call,
                       std::chrono::nanoseconds timeout, std::string_view explanation) const {
  const std::string self = members.name(members.rank);
  const std::string awaited =
      absent.empty() && members.size() == 2 ? members.name(1 - members.rank) : members.name(absent);
  auto& recent = per_process<RecentNotices>();
  bool is_new = recent.admit(text(self, ":", awaited));
  if (const WaitContext* context = WaitContext::current()) {
    call = context->call;
    explanation = context->explanation;
    is_new = recent.admit(text(self, ":", awaited, ":", call));
  }
  if (!is_new) return;
  std::cerr << text("headrace: ", self, " has waited ", in_seconds(waited_), " for ", awaited,
                    " in ", call,
                    timeout < longest_timeout_shown
                        ? text(", and goes on until the timeout of ", in_seconds(timeout), ".")
                        : ", and goes on with no timeout.",
                    explanation.empty() ? "" : " ", explanation, "\n");
}

}  // namespace headrace
