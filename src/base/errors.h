#pragma once

#include <algorithm>
#include <exception>
#include <locale>
#include <sstream>
#include <string>

#include "headrace/error.h"

namespace headrace {

using Kind = Error::Kind;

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
  std::ranges::replace(message, '\0', '?');  // a name may hold one, and `what` would end there
  throw Error(kind, message);
}

// Runs `work`, and gives what it threw.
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
