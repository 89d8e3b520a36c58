// Opens a vendor's library, looks up its functions, and guards against its use after a fork.
#pragma once

#include <dlfcn.h>

#include <atomic>
#include <span>
#include <string>
#include <string_view>

#include "base/process.h"
#include "gpu/calls.h"

namespace headrace::gpu {

struct Opened {
  void* library = nullptr;
  std::string why_not{};
};

// Opens a library. It prefers a copy that is already loaded and whose file name begins with `stem`,
// since a framework's streams mean nothing to a second copy. Otherwise it opens the path in the
// environment variable `variable`, or else the first of `files` that opens. The library is never
// closed, since it has threads of its own.
Opened open_library(std::string_view stem, const char* variable,
                    std::span<const char* const> files);

// Sets `function` to the library's symbol `name`, and returns false if there is none.
template <typename Function>
bool find_symbol(void* library, const char* name, Function*& function) {
  function = reinterpret_cast<Function*>(dlsym(library, name));
  return function != nullptr;
}

// Works like `find_symbol`, but throws HR_UNAVAILABLE. The message calls the library `title`.
void require_symbol(void* library, const char* title, const char* name, auto& function) {
  if (!find_symbol(library, name, function)) unavailable(title, " is too old: it has no ", name);
}

// Detects the use of a vendor's runtime in a forked child, where the runtime does not work.
class ForkGuard {
 public:
  constexpr explicit ForkGuard(const char* runtime) noexcept : runtime_(runtime) {}

  void note_start();
  // Throws HR_UNAVAILABLE in a child that was forked after `note_start`.
  void check() const;

 private:
  const char* runtime_;
  std::atomic<const OwnerProcess*> starter_ = nullptr;
};

}  // namespace headrace::gpu
