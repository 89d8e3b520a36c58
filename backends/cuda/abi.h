// The part of the CUDA driver's ABI that we use, declared here so that the back end builds with no
// toolkit. If a toolkit is installed, abi_check.cpp compares all of it with cuda.h.
#pragma once

#include <cstddef>
#include <cstdint>

#include "gpu/abi.h"

namespace headrace::cuda {

using namespace gpu;  // what HIP has too

namespace result {
using namespace gpu::result;
inline constexpr Result not_ready = 600;
// These results leave the context unusable: the driver is shutting down, memory or a link has
// failed, the context was destroyed, or a kernel has faulted.
inline constexpr Result sticky[] = {4,   214, 220, 226, 700, 702, 709, 710,
                                    714, 715, 716, 717, 718, 719, 721, 911};
}  // namespace result

inline constexpr std::uint64_t legacy_stream_symbols = 1;
inline constexpr int compute_capability_major = 75;
inline constexpr int compute_capability_minor = 76;
inline constexpr int can_use_host_pointer = 91;
inline constexpr int memory_pools_supported = 115;
inline constexpr std::uint64_t instantiate_with_node_priorities = 8;
inline constexpr unsigned event_blocking_sync = 1;
inline constexpr unsigned memory_type_unified = 4;
inline constexpr int pointer_memory_type = 2;
inline constexpr int pointer_device_address = 3;
inline constexpr int pointer_range_start = 11;
inline constexpr int pointer_range_size = 12;
inline constexpr std::uint32_t max_blocks = INT32_MAX;

struct Copy2D {
  struct End {
    std::size_t x = 0;
    std::size_t y = 0;
    unsigned memory_type = memory_type_unified;
    const void* host = nullptr;
    Address address = 0;
    Handle array = nullptr;
    std::size_t pitch = 0;
  };

  End src;
  End dst;
  std::size_t width = 0;
  std::size_t height = 0;
};

using GetProcAddress = Result(const char* name, void** function, int version, std::uint64_t flags,
                              int* status);

// Every call that we make: its name after "cu", the version that fixes its signature, and its
// parameters. cuStreamGetCaptureInfo has a later form, which drivers before CUDA 12.3 lack.
#define HEADRACE_CUDA_CALLS(X)                                                              \
  X(GetErrorName, 6000, Result, const char**)                                               \
  X(GetErrorString, 6000, Result, const char**)                                             \
  X(Init, 2000, unsigned)                                                                   \
  X(DeviceGetCount, 2000, int*)                                                             \
  X(DeviceGet, 2000, int*, int)                                                             \
  X(DeviceGetAttribute, 2000, int*, int, int)                                               \
  X(DeviceGetPCIBusId, 4010, char*, int, int)                                               \
  X(DevicePrimaryCtxRetain, 7000, Handle*, int)                                             \
  X(CtxGetCurrent, 4000, Handle*)                                                           \
  X(CtxPushCurrent, 4000, Handle)                                                           \
  X(CtxPopCurrent, 4000, Handle*)                                                           \
  X(ThreadExchangeStreamCaptureMode, 10010, int*)                                           \
  X(MemAlloc, 3020, Address*, std::size_t)                                                  \
  X(MemFree, 3020, Address)                                                                 \
  X(MemPoolCreate, 11020, Handle*, const PoolProperties*)                                   \
  X(MemAllocFromPoolAsync, 11020, Address*, std::size_t, Handle, Handle)                    \
  X(MemFreeAsync, 11020, Address, Handle)                                                   \
  X(MemHostAlloc, 2020, void**, std::size_t, unsigned)                                      \
  X(MemFreeHost, 2000, void*)                                                               \
  X(MemHostRegister, 6050, void*, std::size_t, unsigned)                                    \
  X(MemHostUnregister, 4000, void*)                                                         \
  X(PointerGetAttributes, 7000, unsigned, int*, void**, Address)                            \
  X(StreamCreateWithPriority, 5050, Handle*, unsigned, int)                                 \
  X(StreamDestroy, 4000, Handle)                                                            \
  X(StreamSynchronize, 2000, Handle)                                                        \
  X(StreamWaitEvent, 3020, Handle, Handle, unsigned)                                        \
  X(StreamIsCapturing, 10000, Handle, int*)                                                 \
  X(StreamBeginCapture, 10010, Handle, int)                                                 \
  X(StreamEndCapture, 10000, Handle, Handle*)                                               \
  X(StreamGetCaptureInfo, 11030, Handle, int*, std::uint64_t*, Handle*, const Handle**,     \
    std::size_t*)                                                                           \
  X(UserObjectCreate, 11030, Handle*, void*, HostFunction, unsigned, unsigned)              \
  X(UserObjectRelease, 11030, Handle, unsigned)                                             \
  X(GraphRetainUserObject, 11030, Handle, Handle, unsigned, unsigned)                       \
  X(GraphInstantiateWithFlags, 11040, Handle*, Handle, std::uint64_t)                       \
  X(GraphDestroy, 10000, Handle)                                                            \
  X(GraphUpload, 11010, Handle, Handle)                                                     \
  X(GraphLaunch, 10000, Handle, Handle)                                                     \
  X(GraphExecDestroy, 10000, Handle)                                                        \
  X(EventCreate, 2000, Handle*, unsigned)                                                   \
  X(EventDestroy, 4000, Handle)                                                             \
  X(EventRecord, 2000, Handle, Handle)                                                      \
  X(EventQuery, 2000, Handle)                                                               \
  X(EventSynchronize, 2000, Handle)                                                         \
  X(MemcpyAsync, 4000, Address, Address, std::size_t, Handle)                               \
  X(Memcpy2DAsync, 3020, const Copy2D*, Handle)                                             \
  X(ModuleLoadData, 2000, Handle*, const void*)                                             \
  X(ModuleGetFunction, 2000, Handle*, Handle, const char*)                                  \
  X(LaunchKernel, 4000, Handle, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, \
    unsigned, Handle, void**, void**)

// Calls that older drivers lack, in the same form.
#define HEADRACE_OPTIONAL_CUDA_CALLS(X) X(FuncLoad, 12040, Handle)

inline constexpr Result nvrtc_invalid_option = 5;

// Every call into NVRTC: its name after "nvrtc", and its parameters.
#define HEADRACE_NVRTC_CALLS(X)                                                                    \
  X(CreateProgram, Handle*, const char*, const char*, int, const char* const*, const char* const*) \
  X(DestroyProgram, Handle*)                                                                       \
  X(CompileProgram, Handle, int, const char* const*)                                               \
  X(GetCUBINSize, Handle, std::size_t*)                                                            \
  X(GetCUBIN, Handle, char*)                                                                       \
  X(GetPTXSize, Handle, std::size_t*)                                                              \
  X(GetPTX, Handle, char*)                                                                         \
  X(GetProgramLogSize, Handle, std::size_t*)                                                       \
  X(GetProgramLog, Handle, char*)

}  // namespace headrace::cuda
