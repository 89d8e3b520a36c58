// Lets a high-level call give its name to the waits beneath it.
#pragma once

#include <string_view>

namespace headrace {

// Names the user's call for which this thread may wait for other ranks. The notice of a long wait
// then names that call, and not the collective beneath it. Only a thread's outermost context is
// used. Both strings must outlive the context.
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
