#include "gpu/loading.h"

#include <dlfcn.h>
#include <link.h>

#include <cstdlib>

#include "base/errors.h"
#include "gpu/calls.h"

namespace headrace::gpu {
namespace {

// Returns the path of a loaded library whose file name begins with `stem`, or null if there is
// none.
const char* loaded_path(std::string_view stem) {
  struct Search {
    std::string_view stem;
    const char* found = nullptr;
  } search{stem};
  dl_iterate_phdr(
      [](dl_phdr_info* object, std::size_t, void* argument) {
        auto& [wanted, found] = *static_cast<Search*>(argument);
        const std::string_view path = object->dlpi_name;
        if (path.substr(path.rfind('/') + 1).starts_with(wanted)) found = object->dlpi_name;
        return found == nullptr ? 0 : 1;
      },
      &search);
  return search.found;
}

}  // namespace

Opened open_library(std::string_view stem, const char* variable,
                    std::span<const char* const> files) {
  constexpr int flags = RTLD_NOW | RTLD_LOCAL;
  // A loaded library answers to its usual names even if its file was renamed, as those in a wheel
  // are.
  for (const char* file : files) {
    if (void* loaded = dlopen(file, flags | RTLD_NOLOAD)) return {loaded};
  }
  // NOLINTBEGIN(concurrency-mt-unsafe): we never set a variable, and each thread has its message
  const char* chosen = loaded_path(stem);
  if (chosen == nullptr) chosen = std::getenv(variable);
  if (chosen != nullptr && *chosen != '\0') files = {&chosen, 1};
  Opened failed;
  for (const char* file : files) {
    if (void* library = dlopen(file, flags)) return {library};
    failed.why_not += text(failed.why_not.empty() ? "" : "; ", dlerror());
  }
  // NOLINTEND(concurrency-mt-unsafe)
  return failed;
}

void ForkGuard::note_start() {
  if (starter_ == nullptr) starter_ = new OwnerProcess;
}

void ForkGuard::check() const {
  if (const OwnerProcess* owner_process = starter_;
      owner_process != nullptr && owner_process->inherited()) {
    unavailable(runtime_, " cannot be used in a process that was forked after its parent had ",
                "started it; start this process with 'spawn' or exec instead");
  }
}

}  // namespace headrace::gpu
