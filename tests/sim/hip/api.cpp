// HIP's ABI over the simulator, with the ways in which it differs from CUDA's.
//
// HEADRACE_SIM_HIP_VERSION sets the version that it reports.
#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <string>
#include <utility>

#include "hip/abi.h"
#include "sim/core/engine.h"
#include "sim/gpu/calls.h"

namespace headrace::sim {
namespace {

using gpu::address_of;
using gpu::pointer_to;

constexpr Result invalid_device = 101;

thread_local int chosen_device = 0;
// It stays until it is asked for, as in HIP 7.
thread_local Result last_error = hip::result::success;

// There is no call that must come first: any starts the runtime.
void start() {
  forbid_forks();
  memory().move_registered();
}

}  // namespace

int current_device() {
  queues().throw_if_faulted(chosen_device);
  return chosen_device;
}

// The calls, by their names after "hip".
namespace calls {
namespace {

constexpr auto& HostMalloc = MemHostAlloc;
constexpr auto& HostFree = MemFreeHost;
constexpr auto& HostRegister = MemHostRegister;
constexpr auto& HostUnregister = MemHostUnregister;
constexpr auto& StreamGetCaptureInfo_v2 = StreamGetCaptureInfo;

void RuntimeGetVersion(int* version) {
  // NOLINTNEXTLINE(concurrency-mt-unsafe): no test sets it while there are threads
  const char* given = std::getenv("HEADRACE_SIM_HIP_VERSION");
  *version = given == nullptr ? 70'000'000 : std::stoi(given);
}

void GetLastError() { throw VendorCode(std::exchange(last_error, hip::result::success)); }

void GetDeviceCount(int* count) {
  if (settings().devices == 0) throw VendorCode(no_device);
  *count = settings().devices;
}

void DeviceGetAttribute(int* value, int attribute, int /*device*/) {
  require(attribute == hip::memory_pools_supported, "this attribute is not simulated");
  *value = settings().pools;
}

void GetDevice(int* device) { *device = chosen_device; }

void SetDevice(int device) {
  if (device < 0 || device >= settings().devices) throw VendorCode(invalid_device);
  chosen_device = device;
}

void Malloc(void** data, std::size_t bytes) {
  Address address = 0;
  MemAlloc(&address, bytes);
  *data = pointer_to(address);
}

void Free(void* data) { MemFree(address_of(data)); }

void MallocFromPoolAsync(void** data, std::size_t bytes, Handle pool, Handle stream) {
  Address address = 0;
  MemAllocFromPoolAsync(&address, bytes, pool, stream);
  *data = pointer_to(address);
}

void FreeAsync(void* data, Handle stream) { MemFreeAsync(address_of(data), stream); }

// Pageable memory is an error, where CUDA gives zeros.
Region known_region(void* data) {
  current_device();
  const Region region = memory().describe(address_of(data));
  if (region.bytes == 0) throw Refusal(Refusal::invalid_value);
  return region;
}

void HostGetDevicePointer(void** on_device, void* data, unsigned flags) {
  const Region region = known_region(data);
  require(flags == 0 && region.kind != Kind::device, "this is not memory of the host");
  *on_device = pointer_to(address_of(data) + (region.kind == Kind::registered ? moved_by : 0));
}

void PointerGetAttribute(void* value, int attribute, void* data) {
  const Region region = known_region(data);
  if (attribute == hip::pointer_memory_type) {
    *static_cast<unsigned*>(value) = memory_type_of(region);
  } else {
    require(attribute == hip::pointer_range_start, "this pointer attribute is not simulated");
    *static_cast<Address*>(value) = region.address;
  }
}

// There are three priorities.
void StreamCreateWithPriority(Handle* stream, unsigned flags, int priority) {
  *stream = queues().create_stream(current_device(), (flags & hip::stream_non_blocking) == 0,
                                   std::clamp(priority, -1, 1));
}

void StreamWriteValue32(Handle stream, void* word, std::uint32_t value, unsigned flags) {
  require(flags == 0, "a write takes no flags");
  const int device = current_device();
  Claims claims(device, Claims::By::kernel);
  auto* target = reinterpret_cast<std::uint32_t*>(claims.add(address_of(word), sizeof value));
  queues().post(device, stream, {Work::Kind::uncapturable, claims.take(), [=] {
                                   std::atomic_ref(*target).store(value, std::memory_order_release);
                                 }});
}

void GraphInstantiateWithFlags(Handle* executable, Handle graph, std::uint64_t /*ignored*/) {
  current_device();
  *executable = graphs().instantiate(graph, false);
}

void EventCreateWithFlags(Handle* event, unsigned /*flags*/) {
  *event = queues().create_event(current_device());
}

// These two break a capture even from a thread that is relaxed.
void EventQuery(Handle event) {
  queues().unsafe_call(CaptureMode::global);
  queues().query_event(event);
}

void EventSynchronize(Handle event) {
  queues().unsafe_call(CaptureMode::global);
  queues().synchronize_event(event);
}

void Memcpy2DAsync(void* dst, std::size_t dst_pitch, const void* src, std::size_t src_pitch,
                   std::size_t width, std::size_t height, int kind, Handle stream) {
  require(kind == hip::copy_by_address, "this kind of copy is not simulated");
  if (std::min(dst_pitch, src_pitch) < width) throw VendorCode(hip::result::invalid_pitch);
  copy_rows(current_device(), stream,
            {address_of(dst), address_of(src), width, height, dst_pitch, src_pitch});
}

void MemcpyAsync(void* dst, const void* src, std::size_t bytes, int kind, Handle stream) {
  Memcpy2DAsync(dst, bytes, src, bytes, bytes, 1, kind, stream);
}

void ModuleGetFunction(Handle* function, Handle module, const char* name) {
  FindKernel(function, module, name);
}

void ModuleLaunchKernel(Handle kernel, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                        unsigned block_x, unsigned block_y, unsigned block_z, unsigned shared_bytes,
                        Handle stream, void** arguments, void** extra) {
  const std::size_t tier = static_cast<const Function*>(kernel)->tier;
  require(tier == gpu::value_tiers || sizeof(gpu::Grid) + gpu::tier_bytes[tier] <= 4096,
          "a kernel's arguments take more than 4 KiB");
  require(std::uint64_t{grid_x} * block_x <= UINT32_MAX, "a grid has too many threads");
  LaunchKernel(kernel, grid_x, grid_y, grid_z, block_x, block_y, block_z, shared_bytes, stream,
               arguments, extra);
}

}  // namespace
}  // namespace calls

namespace {

template <typename Call>
Result answer_and_remember(std::string_view name, const Call& call) noexcept {
  const Result result = answer(name, [&] {
    start();
    call();
  });
  if (result != hip::result::success && name != "hipGetLastError") last_error = result;
  return result;
}

}  // namespace

// A friend of a template can name the parameters, which the list gives only as types.
#define HEADRACE_EXPORT(name, ...)                                                 \
  extern "C" Result hip##name(__VA_ARGS__);                                        \
  template <typename... Parameters>                                                \
  struct Export##name {                                                            \
    friend Result hip##name(Parameters... arguments) {                             \
      return answer_and_remember("hip" #name, [&] { calls::name(arguments...); }); \
    }                                                                              \
  };                                                                               \
  template struct Export##name<__VA_ARGS__>;                                       \
  [[gnu::used]] constexpr auto* exported##name = &hip##name;
HEADRACE_HIP_CALLS(HEADRACE_EXPORT)
HEADRACE_EXPORT(EventQuery, Handle)
HEADRACE_EXPORT(EventSynchronize, Handle)

extern "C" const char* hipGetErrorName(Result result) {
  const auto* code = std::ranges::find(codes, result, &Code::result);
  return code == std::end(codes) ? "hipErrorUnknown" : code->hip_name;
}

extern "C" const char* hipGetErrorString(Result /*result*/) { return "simulated"; }

}  // namespace headrace::sim
