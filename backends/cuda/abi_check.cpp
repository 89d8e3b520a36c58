// Checks abi.h against NVIDIA's headers at compile time. It is built only if there is a toolkit.
#include <cuda.h>
#include <cudaTypedefs.h>

#include <algorithm>
#include <cstddef>
#include <type_traits>

#include "cuda/abi.h"
#include "gpu/same_shape.h"

namespace headrace::cuda {
namespace {

#define HEADRACE_CHECK(name, version, ...) \
  static_assert(same_call(std::add_pointer_t<Result(__VA_ARGS__)>(), PFN_cu##name##_v##version()));
HEADRACE_CUDA_CALLS(HEADRACE_CHECK)
HEADRACE_OPTIONAL_CUDA_CALLS(HEADRACE_CHECK)
static_assert(same_call(std::add_pointer_t<GetProcAddress>(), PFN_cuGetProcAddress_v12000()));

static_assert(result::success == CUDA_SUCCESS);
static_assert(result::invalid_value == CUDA_ERROR_INVALID_VALUE);
static_assert(result::out_of_memory == CUDA_ERROR_OUT_OF_MEMORY);
static_assert(result::not_ready == CUDA_ERROR_NOT_READY);
static_assert(result::capture_implicit == CUDA_ERROR_STREAM_CAPTURE_IMPLICIT);

#if CUDA_VERSION >= 13000
constexpr Result sticky[] = {CUDA_ERROR_DEINITIALIZED,        CUDA_ERROR_ECC_UNCORRECTABLE,
                             CUDA_ERROR_NVLINK_UNCORRECTABLE, CUDA_ERROR_CONTAINED,
                             CUDA_ERROR_ILLEGAL_ADDRESS,      CUDA_ERROR_LAUNCH_TIMEOUT,
                             CUDA_ERROR_CONTEXT_IS_DESTROYED, CUDA_ERROR_ASSERT,
                             CUDA_ERROR_HARDWARE_STACK_ERROR, CUDA_ERROR_ILLEGAL_INSTRUCTION,
                             CUDA_ERROR_MISALIGNED_ADDRESS,   CUDA_ERROR_INVALID_ADDRESS_SPACE,
                             CUDA_ERROR_INVALID_PC,           CUDA_ERROR_LAUNCH_FAILED,
                             CUDA_ERROR_TENSOR_MEMORY_LEAK,   CUDA_ERROR_EXTERNAL_DEVICE};
static_assert(std::ranges::equal(result::sticky, sticky));
#endif

static_assert(legacy_stream_symbols == CU_GET_PROC_ADDRESS_LEGACY_STREAM);
static_assert(compute_capability_major == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR);
static_assert(compute_capability_minor == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR);
static_assert(can_use_host_pointer == CU_DEVICE_ATTRIBUTE_CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM);
static_assert(memory_pools_supported == CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED);
static_assert(capture_mode_relaxed == CU_STREAM_CAPTURE_MODE_RELAXED);
static_assert(capture_status_none == CU_STREAM_CAPTURE_STATUS_NONE);
static_assert(capture_status_active == CU_STREAM_CAPTURE_STATUS_ACTIVE);
static_assert(instantiate_with_node_priorities == CUDA_GRAPH_INSTANTIATE_FLAG_USE_NODE_PRIORITY);
static_assert(user_object_no_destructor_sync == CU_USER_OBJECT_NO_DESTRUCTOR_SYNC);
static_assert(user_object_move == CU_GRAPH_USER_OBJECT_MOVE);
static_assert(stream_non_blocking == CU_STREAM_NON_BLOCKING);
static_assert(event_blocking_sync == CU_EVENT_BLOCKING_SYNC);
static_assert(event_disable_timing == CU_EVENT_DISABLE_TIMING);
static_assert(host_portable == CU_MEMHOSTALLOC_PORTABLE);
static_assert(host_portable == CU_MEMHOSTREGISTER_PORTABLE);
static_assert(host_device_map == CU_MEMHOSTALLOC_DEVICEMAP);
static_assert(host_device_map == CU_MEMHOSTREGISTER_DEVICEMAP);
static_assert(memory_type_host == CU_MEMORYTYPE_HOST);
static_assert(memory_type_unified == CU_MEMORYTYPE_UNIFIED);
static_assert(pointer_memory_type == CU_POINTER_ATTRIBUTE_MEMORY_TYPE);
static_assert(pointer_device_address == CU_POINTER_ATTRIBUTE_DEVICE_POINTER);
static_assert(pointer_range_start == CU_POINTER_ATTRIBUTE_RANGE_START_ADDR);
static_assert(pointer_range_size == CU_POINTER_ATTRIBUTE_RANGE_SIZE);

static_assert(PoolProperties().allocation_type == CU_MEM_ALLOCATION_TYPE_PINNED);
static_assert(PoolProperties().handle_types == CU_MEM_HANDLE_TYPE_NONE);
static_assert(PoolProperties().location_type == CU_MEM_LOCATION_TYPE_DEVICE);
static_assert(offsetof(PoolProperties, handle_types) == offsetof(CUmemPoolProps, handleTypes));
static_assert(offsetof(PoolProperties, location_type) == offsetof(CUmemPoolProps, location.type));
static_assert(offsetof(PoolProperties, device) == offsetof(CUmemPoolProps, location.id));

static_assert(offsetof(Copy2D, src.memory_type) == offsetof(CUDA_MEMCPY2D, srcMemoryType));
static_assert(offsetof(Copy2D, src.address) == offsetof(CUDA_MEMCPY2D, srcDevice));
static_assert(offsetof(Copy2D, src.pitch) == offsetof(CUDA_MEMCPY2D, srcPitch));
static_assert(offsetof(Copy2D, dst.memory_type) == offsetof(CUDA_MEMCPY2D, dstMemoryType));
static_assert(offsetof(Copy2D, dst.address) == offsetof(CUDA_MEMCPY2D, dstDevice));
static_assert(offsetof(Copy2D, dst.pitch) == offsetof(CUDA_MEMCPY2D, dstPitch));
static_assert(offsetof(Copy2D, width) == offsetof(CUDA_MEMCPY2D, WidthInBytes));
static_assert(offsetof(Copy2D, height) == offsetof(CUDA_MEMCPY2D, Height));

}  // namespace
}  // namespace headrace::cuda
