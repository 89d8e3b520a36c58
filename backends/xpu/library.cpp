#include "xpu/library.h"

#include <string>

#include "core/fail.h"
#include "gpu/loading.h"

namespace headrace::xpu {
namespace {

using gpu::unavailable;

constinit gpu::ForkGuard fork_guard("An XPU");

std::string describe(const char* call, int code) {
  const auto with = [&](const char* meaning) { return text(call, " gave error ", code, meaning); };
  switch (code) {
    case result::invalid_device:
      return with(" (invalid device)");
    case result::out_of_memory:
      return with(" (out of memory)");
    case result::invalid_parameter:
      return with(" (invalid parameter)");
    case result::unsupported:
      return with(" (not supported)");
    case result::timeout:
      return with(" (timed out)");
    case result::busy:
      return with(" (busy)");
    default:
      return with("");
  }
}

Library start() {
  constexpr const char* files[] = {"libxpurt.so", "libxpurt.so.2", "libxpurt.so.1"};
  const auto [runtime, why_not] = gpu::open_library("libxpurt", "HEADRACE_XPU_RUNTIME", files);
  if (runtime == nullptr) unavailable("there is no Kunlunxin runtime: ", why_not);
  Library xpu;
#define HEADRACE_REQUIRE(call, ...) \
  gpu::require_symbol(runtime, "the Kunlunxin runtime", xpu.call.name, xpu.call.function);
#define HEADRACE_RESOLVE(call, ...) gpu::find_symbol(runtime, xpu.call.name, xpu.call.function);
  HEADRACE_XPU_CALLS(HEADRACE_REQUIRE)
  HEADRACE_XPU_OPTIONAL_CALLS(HEADRACE_RESOLVE)
#undef HEADRACE_RESOLVE
#undef HEADRACE_REQUIRE

  fork_guard.note_start();
  const int code = xpu.device_count.unchecked(&xpu.devices);
  if (code != 0) unavailable(describe(xpu.device_count.name, code));
  return xpu;
}

}  // namespace

void check(const char* call, int code) {
  if (code == 0) return;
  throw Failure(code == result::out_of_memory ? HR_OUT_OF_MEMORY : HR_FAILED, describe(call, code));
}

const Library& library() {
  fork_guard.check();
  static const Library started = start();
  return started;
}

}  // namespace headrace::xpu
