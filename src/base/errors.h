// Helpers that format, throw and capture errors.
#pragma once

#include <algorithm>
#include <exception>
#include <locale>
#include <sstream>
#include <string>

#include "headrace/error.h"

namespace headrace {

using Kind = Error::Kind;

// Concatenates the parts as `operator<<` prints them, whatever the program's locale.
template <typename... Parts>
std::string text(const Parts&... parts) {
  std::ostringstream out;
  out.imbue(std::locale::classic());
  (out << ... << parts);
  return out.str();
}

template <typename... Parts>
[[noreturn]] void fail(Kind kind, const Parts&... parts) {
  std::string message = text(parts...);
  // A name may contain a NUL, which would cut `what()` short.
  std::ranges::replace(message, '\0', '?');
  throw Error(kind, message);
}

// Runs `work`, and returns the exception that it threw, or null.
template <typename Work>
std::exception_ptr attempt(const Work& work) noexcept {
  try {
    work();
  } catch (...) {
    return std::current_exception();
  }
  return nullptr;
}

}  // namespace headrace
