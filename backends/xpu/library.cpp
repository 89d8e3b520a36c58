#include "xpu/library.h"

#include <string>

#include "base/errors.h"
#include "gpu/loading.h"

namespace headrace::xpu {
namespace {

using gpu::unavailable;

constinit gpu::ForkGuard fork_guard("An XPU");

std::string describe(const char* call, int code) {
  const char* meaning = "";
  if (code == result::invalid_device) meaning = " (invalid device)";
  if (code == result::out_of_memory) meaning = " (out of memory)";
  if (code == result::invalid_parameter) meaning = " (invalid parameter)";
  if (code == result::unsupported) meaning = " (not supported)";
  if (code == result::timeout) meaning = " (timed out)";
  if (code == result::busy) meaning = " (busy)";
  return text(call, " gave error ", code, meaning);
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
