#include "nccl/library.h"

#include <string_view>

#include "base/errors.h"
#include "cuda/context.h"
#include "gpu/loading.h"
#include "hip/context.h"

namespace headrace::nccl {
namespace {

constexpr const char* nvidia_files[] = {"libnccl.so.2"};
constexpr const char* amd_files[] = {"librccl.so.1", "/opt/rocm/lib/librccl.so.1"};

constexpr Flavor nvidia{"NCCL", "HEADRACE_NCCL", "libnccl.so", nvidia_files, cuda::context_of};
constexpr Flavor amd{"RCCL", "HEADRACE_RCCL", "librccl.so", amd_files, hip::context_of};

Library start(const Flavor& flavor) {
  const gpu::Opened opened = gpu::open_library(flavor.stem, flavor.variable, flavor.files);
  if (opened.library == nullptr) {
    fail(Kind::device, "collectives on a GPU need ", flavor.name, ": ", opened.why_not,
         "; import the framework first, or set ", flavor.variable, " to the path of ",
         flavor.files.front());
  }
  const auto resolve = [&](const char* name, auto& function) {
    if (!gpu::find_symbol(opened.library, name, function))
      fail(Kind::device, "this ", flavor.name, " is too old: it has no ", name);
  };

  Library nccl;
  nccl.background = text(flavor.name, "'s work in the background");
  resolve("ncclGetErrorString", nccl.errors.meaning_of);
  resolve("ncclGetLastError", nccl.errors.last_error);
#define HEADRACE_RESOLVE(entry, ...)              \
  resolve(nccl.entry.name, nccl.entry.unchecked); \
  nccl.entry.errors = nccl.errors;
  HEADRACE_NCCL_CALLS(HEADRACE_RESOLVE)
#undef HEADRACE_RESOLVE

  int version = 0;
  nccl.GetVersion(&version);
  if (version < oldest_version) {
    fail(Kind::device, "this ", flavor.name, " is too old: its version is ", version, "; install ",
         oldest_version, " or later");
  }
  return nccl;
}

}  // namespace

const Flavor& flavor_of(Device device) {
  return std::string_view(device.backend().name) == "hip" ? amd : nvidia;
}

void Errors::check(const char* call, Result result) const {
  if (result == result::success || result == result::in_progress) return;
  const char* last = last_error(nullptr);
  const std::string_view detail = last == nullptr ? "" : last;
  fail(Kind::device, call, " gave error ", result, " (", meaning_of(result), ")",
       detail.empty() ? "" : ": ", detail);
}

const Library& library(Device device) {
  // The tables are never destroyed, because a communicator may be released while the process exits.
  if (&flavor_of(device) == &amd) {
    static const Library* const rccl = new Library(start(amd));
    return *rccl;
  }
  static const Library* const nccl = new Library(start(nvidia));
  return *nccl;
}

}  // namespace headrace::nccl
