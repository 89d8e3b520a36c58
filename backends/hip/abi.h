// The part of HIP's ABI that we use, declared here so that the back end builds with no ROCm.
// abi_check.cpp compares all of it with the vendor's headers.
#pragma once

#include <cstddef>
#include <cstdint>

#include "gpu/abi.h"

namespace headrace::hip {

using namespace gpu;  // what CUDA has too

namespace result {
using namespace gpu::result;
inline constexpr Result invalid_pitch = 12;
// These results leave the device unusable: the runtime is shutting down, memory has failed, or a
// kernel has faulted. CUDA's 709 is not among them, since here it means a stream that is not known.
inline constexpr Result sticky[] = {4, 214, 700, 702, 710, 719};
}  // namespace result

// A version is 10,000,000 * major + 100,000 * minor + patch. In older versions, a graph could not
// be destroyed while it ran.
inline constexpr int oldest_version = 60'200'000;

inline constexpr int memory_pools_supported = 88;
inline constexpr unsigned host_coherent = 0x4000'0000;
inline constexpr int copy_by_address = 4;
inline constexpr int pointer_memory_type = 2;
inline constexpr int pointer_range_start = 11;

using GetErrorText = const char*(Result);

// Every call of ours that gives a result: its name after "hip", and its parameters. There is
// neither hipEventQuery nor hipEventSynchronize; events.h says why.
#define HEADRACE_HIP_CALLS(X)                                                                     \
  X(RuntimeGetVersion, int*)                                                                      \
  X(GetLastError)                                                                                 \
  X(GetDeviceCount, int*)                                                                         \
  X(DeviceGetAttribute, int*, int, int)                                                           \
  X(DeviceGetPCIBusId, char*, int, int)                                                           \
  X(GetDevice, int*)                                                                              \
  X(SetDevice, int)                                                                               \
  X(ThreadExchangeStreamCaptureMode, int*)                                                        \
  X(Malloc, void**, std::size_t)                                                                  \
  X(Free, void*)                                                                                  \
  X(MemPoolCreate, Handle*, const PoolProperties*)                                                \
  X(MallocFromPoolAsync, void**, std::size_t, Handle, Handle)                                     \
  X(FreeAsync, void*, Handle)                                                                     \
  X(HostMalloc, void**, std::size_t, unsigned)                                                    \
  X(HostFree, void*)                                                                              \
  X(HostRegister, void*, std::size_t, unsigned)                                                   \
  X(HostUnregister, void*)                                                                        \
  X(HostGetDevicePointer, void**, void*, unsigned)                                                \
  X(PointerGetAttribute, void*, int, void*)                                                       \
  X(StreamCreateWithPriority, Handle*, unsigned, int)                                             \
  X(StreamDestroy, Handle)                                                                        \
  X(StreamSynchronize, Handle)                                                                    \
  X(StreamWaitEvent, Handle, Handle, unsigned)                                                    \
  X(StreamWriteValue32, Handle, void*, std::uint32_t, unsigned)                                   \
  X(StreamIsCapturing, Handle, int*)                                                              \
  X(StreamBeginCapture, Handle, int)                                                              \
  X(StreamEndCapture, Handle, Handle*)                                                            \
  X(StreamGetCaptureInfo_v2, Handle, int*, std::uint64_t*, Handle*, const Handle**, std::size_t*) \
  X(UserObjectCreate, Handle*, void*, HostFunction, unsigned, unsigned)                           \
  X(UserObjectRelease, Handle, unsigned)                                                          \
  X(GraphRetainUserObject, Handle, Handle, unsigned, unsigned)                                    \
  X(GraphInstantiateWithFlags, Handle*, Handle, std::uint64_t)                                    \
  X(GraphDestroy, Handle)                                                                         \
  X(GraphUpload, Handle, Handle)                                                                  \
  X(GraphLaunch, Handle, Handle)                                                                  \
  X(GraphExecDestroy, Handle)                                                                     \
  X(EventCreateWithFlags, Handle*, unsigned)                                                      \
  X(EventDestroy, Handle)                                                                         \
  X(EventRecord, Handle, Handle)                                                                  \
  X(MemcpyAsync, void*, const void*, std::size_t, int, Handle)                                    \
  X(Memcpy2DAsync, void*, std::size_t, const void*, std::size_t, std::size_t, std::size_t, int,   \
    Handle)                                                                                       \
  X(ModuleLoadData, Handle*, const void*)                                                         \
  X(ModuleGetFunction, Handle*, Handle, const char*)                                              \
  X(ModuleLaunchKernel, Handle, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned,       \
    unsigned, Handle, void**, void**)

}  // namespace headrace::hip
