#pragma once

#include <unistd.h>

#include <cerrno>
#include <system_error>
#include <tuple>
#include <utility>

#include "base/errors.h"

namespace headrace::shm {

// Gives `result`, or throws errno if it is negative.
template <typename Result>
Result checked(Result result, const char* action) {
  if (result < 0)
    fail(Kind::memory, "cannot ", action, ": ", std::generic_category().message(errno));
  return result;
}

class Descriptor {
 public:
  explicit Descriptor(int number) noexcept : number_(number) {}
  Descriptor(Descriptor&& other) noexcept : number_(std::exchange(other.number_, -1)) {}
  Descriptor& operator=(Descriptor&&) = delete;
  ~Descriptor() {
    if (number_ >= 0) std::ignore = close(number_);  // none of these has anything to flush
  }

  [[nodiscard]] int number() const noexcept { return number_; }

 private:
  int number_;
};

}  // namespace headrace::shm
