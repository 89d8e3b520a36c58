// Checks abi.h against HIP's headers at compile time. It is built only if they are installed.
#define __HIP_PLATFORM_AMD__
#define __HIP_DISABLE_CPP_FUNCTIONS__  // overloads, whose addresses could not be taken
#include <hip/hip_runtime_api.h>

#include <algorithm>
#include <cstddef>
#include <type_traits>

#include "gpu/same_shape.h"
#include "hip/abi.h"

namespace headrace::hip {
namespace {

static_assert(HIP_VERSION >= oldest_version, "these headers are too old to tell");
static_assert(HIP_VERSION / 100'000 == (100 * HIP_VERSION_MAJOR) + HIP_VERSION_MINOR);

// This function is overloaded despite the macro above.
constexpr hipError_t (&hipMallocFromPoolAsync)(void**, std::size_t, hipMemPool_t,
                                               hipStream_t) = ::hipMallocFromPoolAsync;

#define HEADRACE_CHECK(name, ...) \
  static_assert(same_call(std::add_pointer_t<Result(__VA_ARGS__)>(), &hip##name));
HEADRACE_HIP_CALLS(HEADRACE_CHECK)
static_assert(same_call(std::add_pointer_t<GetErrorText>(), &hipGetErrorName));
static_assert(same_call(std::add_pointer_t<GetErrorText>(), &hipGetErrorString));

static_assert(result::success == hipSuccess);
static_assert(result::invalid_value == hipErrorInvalidValue);
static_assert(result::out_of_memory == hipErrorOutOfMemory);
static_assert(result::invalid_pitch == hipErrorInvalidPitchValue);
static_assert(result::capture_implicit == hipErrorStreamCaptureImplicit);

constexpr Result sticky[] = {hipErrorDeinitialized,  hipErrorECCNotCorrectable,
                             hipErrorIllegalAddress, hipErrorLaunchTimeOut,
                             hipErrorAssert,         hipErrorLaunchFailure};
static_assert(std::ranges::equal(result::sticky, sticky));

static_assert(memory_pools_supported == hipDeviceAttributeMemoryPoolsSupported);
static_assert(capture_mode_relaxed == hipStreamCaptureModeRelaxed);
static_assert(capture_status_none == hipStreamCaptureStatusNone);
static_assert(capture_status_active == hipStreamCaptureStatusActive);
static_assert(user_object_no_destructor_sync == hipUserObjectNoDestructorSync);
static_assert(user_object_move == hipGraphUserObjectMove);
static_assert(stream_non_blocking == hipStreamNonBlocking);
static_assert(event_disable_timing == hipEventDisableTiming);
static_assert(host_portable == hipHostMallocPortable);
static_assert(host_portable == hipHostRegisterPortable);
static_assert(host_device_map == hipHostMallocMapped);
static_assert(host_device_map == hipHostRegisterMapped);
static_assert(host_coherent == hipHostMallocCoherent);
static_assert(memory_type_host == hipMemoryTypeHost);
static_assert(copy_by_address == hipMemcpyDefault);
static_assert(pointer_memory_type == HIP_POINTER_ATTRIBUTE_MEMORY_TYPE);
static_assert(pointer_range_start == HIP_POINTER_ATTRIBUTE_RANGE_START_ADDR);

static_assert(PoolProperties().allocation_type == hipMemAllocationTypePinned);
static_assert(PoolProperties().handle_types == hipMemHandleTypeNone);
static_assert(PoolProperties().location_type == hipMemLocationTypeDevice);
static_assert(offsetof(PoolProperties, handle_types) == offsetof(hipMemPoolProps, handleTypes));
static_assert(offsetof(PoolProperties, location_type) == offsetof(hipMemPoolProps, location.type));
static_assert(offsetof(PoolProperties, device) == offsetof(hipMemPoolProps, location.id));

}  // namespace
}  // namespace headrace::hip
