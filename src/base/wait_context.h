#pragma once

#include <string_view>

namespace headrace {

// Names the user's call on whose behalf this thread may wait for other ranks, so that the notice of
// a long wait speaks of that call and not of the collective beneath it. The outermost context of a
// thread counts. Both strings must outlive it.
class WaitContext {
 public:
  // `why` is a whole sentence that says why a rank may be late, or what to do about it.
  WaitContext(std::string_view user_call, std::string_view why) noexcept
      : call(user_call), explanation(why) {
    if (current_ == nullptr) current_ = this;
  }
  WaitContext(const WaitContext&) = delete;
  WaitContext& operator=(const WaitContext&) = delete;
  ~WaitContext() {
    if (current_ == this) current_ = nullptr;
  }

  static const WaitContext* current() noexcept { return current_; }

  const std::string_view call;
  const std::string_view explanation;

 private:
  static inline thread_local const WaitContext* current_ = nullptr;
};

}  // namespace headrace
