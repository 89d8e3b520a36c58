#pragma once

#include <cerrno>
#include <system_error>

#include "base/errors.h"

namespace headrace::shm {

// Returns the result of a system call, or throws an error with errno if it is negative.
template <typename Result>
Result checked(Result result, const char* action) {
  if (result < 0)
    fail(Kind::memory, "cannot ", action, ": ", std::generic_category().message(errno));
  return result;
}

}  // namespace headrace::shm
