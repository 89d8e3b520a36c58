// This file has the system-call helpers of the shared-memory engine.
#pragma once

#include <unistd.h>

#include <cerrno>
#include <system_error>
#include <tuple>
#include <utility>

#include "base/errors.h"

namespace headrace::shm {

// Returns the result of a system call, or throws an error with errno if it is negative.
template <typename Result>
Result checked(Result result, const char* action) {
  if (result < 0)
    fail(Kind::memory, "cannot ", action, ": ", std::generic_category().message(errno));
  return result;
}

// Owns a file descriptor, and closes it.
class Descriptor {
 public:
  explicit Descriptor(int number) noexcept : number_(number) {}
  Descriptor(Descriptor&& other) noexcept : number_(std::exchange(other.number_, -1)) {}
  Descriptor& operator=(Descriptor&&) = delete;
  ~Descriptor() {
    if (number_ >= 0) std::ignore = close(number_);  // A socket or memfd has nothing to flush.
  }

  [[nodiscard]] int number() const noexcept { return number_; }

 private:
  int number_;
};

}  // namespace headrace::shm
