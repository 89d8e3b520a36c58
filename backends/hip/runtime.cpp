#include "hip/runtime.h"

#include <algorithm>
#include <string>
#include <tuple>

#include "base/errors.h"
#include "gpu/loading.h"

namespace headrace::hip {
namespace {

constexpr const char* runtime_files[] = {"libamdhip64.so.7", "libamdhip64.so.6", "libamdhip64.so",
                                         "/opt/rocm/lib/libamdhip64.so"};

constinit ForkGuard fork_guard("HIP");

std::string describe(const Runtime& hip, const char* call, Result result) {
  return text(call, " gave ", hip.name_of(result), " (", hip.meaning_of(result), ")");
}

constexpr Errors errors{.explain =
                            [](const char* call, Result result) {
                              return Failure(status_of(result, result::sticky),
                                             describe(runtime(), call, result));
                            },
                        // Since HIP 7 the last error outlasts later calls, so PyTorch would blame
                        // it on its next kernel.
                        .forget = [] { std::ignore = runtime().GetLastError.unchecked(); }};

Runtime start() {
  const auto [library, why_not] = open_library("libamdhip64.so", "HEADRACE_HIP", runtime_files);
  if (library == nullptr) {
    unavailable("there is no HIP runtime: ", why_not,
                "; import the framework first, or set HEADRACE_HIP to the path of libamdhip64.so");
  }
  Runtime hip;
#define HEADRACE_RESOLVE(call, ...)                                              \
  require_symbol(library, "the HIP runtime", hip.call.name, hip.call.unchecked); \
  hip.call.errors = &errors;
  HEADRACE_HIP_CALLS(HEADRACE_RESOLVE)
#undef HEADRACE_RESOLVE
  require_symbol(library, "the HIP runtime", "hipGetErrorName", hip.name_of);
  require_symbol(library, "the HIP runtime", "hipGetErrorString", hip.meaning_of);

  // Any call starts the runtime, so the start is noted before the first call.
  fork_guard.note_start();
  const auto require = [&](const auto& call, auto argument) {
    const Result result = call.unchecked(argument);
    if (result == result::success) return;
    std::ignore = hip.GetLastError.unchecked();
    unavailable(describe(hip, call.name, result));
  };
  int version = 0;
  require(hip.RuntimeGetVersion, &version);
  if (version < oldest_version) {
    const auto release = [](int of) { return text(of / 10'000'000, ".", of / 100'000 % 100); };
    unavailable("the HIP runtime is too old: it is ", release(version), ", and we need ",
                release(oldest_version));
  }
  require(hip.GetDeviceCount, &hip.devices);
  return hip;
}

}  // namespace

const Runtime& runtime() {
  fork_guard.check();
  static const Runtime started = start();
  return started;
}

}  // namespace headrace::hip
