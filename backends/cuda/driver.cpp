#include "cuda/driver.h"

#include <dlfcn.h>

#include <string>

#include "base/errors.h"
#include "gpu/loading.h"

namespace headrace::cuda {
namespace {

constinit ForkGuard fork_guard("CUDA");

std::string describe(const Driver& cu, const char* call, Result result) {
  const char* name = nullptr;
  const char* meaning = nullptr;
  if (cu.GetErrorName.unchecked(result, &name) != result::success ||
      cu.GetErrorString.unchecked(result, &meaning) != result::success) {
    return text(call, " gave error ", result);
  }
  return text(call, " gave ", name, " (", meaning, ")");
}

constexpr Errors errors{.explain =
                            [](const char* call, Result result) {
                              return Failure(status_of(result, result::sticky),
                                             describe(driver(), call, result));
                            },
                        .forget = [] {}};

// Opens the driver, and returns its function for finding the others. The library is never closed,
// since the driver has threads of its own.
GetProcAddress* open_driver() {
  // The name without a version may be the toolkit's stub.
  void* library = dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);
  // NOLINTNEXTLINE(concurrency-mt-unsafe): glibc keeps this message for each thread
  if (library == nullptr) unavailable("there is no NVIDIA driver: ", dlerror());
  void* lookup = dlsym(library, "cuGetProcAddress_v2");
  if (lookup == nullptr) unavailable("the NVIDIA driver is too old: it must support CUDA 12");
  return reinterpret_cast<GetProcAddress*>(lookup);
}

template <typename... Parameters>
bool resolve(GetProcAddress* lookup, int version, Call<Parameters...>& call) {
  void* function = nullptr;
  if (lookup(call.name, &function, version, legacy_stream_symbols, nullptr) != result::success ||
      function == nullptr) {
    return false;
  }
  call.unchecked = reinterpret_cast<Result (*)(Parameters...)>(function);
  call.errors = &errors;
  return true;
}

Driver start() {
  GetProcAddress* lookup = open_driver();
  Driver cu;
#define HEADRACE_RESOLVE(name, version, ...) resolve(lookup, version, cu.name);
  HEADRACE_OPTIONAL_CUDA_CALLS(HEADRACE_RESOLVE)
#undef HEADRACE_RESOLVE
  const auto require_call = [&](int version, auto& call) {
    if (!resolve(lookup, version, call)) unavailable("the NVIDIA driver has no ", call.name);
  };
#define HEADRACE_RESOLVE(member, version, ...) require_call(version, cu.member);
  HEADRACE_CUDA_CALLS(HEADRACE_RESOLVE)
#undef HEADRACE_RESOLVE

  fork_guard.note_start();
  const auto require = [&](const auto& call, auto argument) {
    const Result result = call.unchecked(argument);
    if (result != result::success) unavailable(describe(cu, call.name, result));
  };
  require(cu.Init, 0U);
  require(cu.DeviceGetCount, &cu.devices);
  return cu;
}

}  // namespace

const Driver& driver() {
  fork_guard.check();
  static const Driver started = start();
  return started;
}

}  // namespace headrace::cuda
