// The calls that the simulated CUDA driver and HIP runtime have in common.
#pragma once

#include <algorithm>
#include <cstdint>
#include <list>
#include <mutex>
#include <new>
#include <string_view>
#include <utility>

#include "gpu/abi.h"
#include "gpu/pieces.h"
#include "sim/core/graphs.h"
#include "sim/core/memory.h"
#include "sim/core/queues.h"
#include "sim/core/rules.h"
#include "sim/core/user_objects.h"
#include "sim/gpu/current_device.h"
#include "sim/gpu/launch.h"

namespace headrace::sim {

using gpu::Address;
using gpu::Handle;
using gpu::HostFunction;
using gpu::PoolProperties;
using gpu::Result;
using Kind = Region::Kind;

inline constexpr Result no_device = 100;
inline constexpr Result not_found = 500;

// Both vendors give these the same numbers.
struct Code {
  Refusal::Reason reason;
  Result result;
  const char* cuda_name;
  const char* hip_name;
};

inline constexpr Code codes[] = {
    {Refusal::invalid_value, 1, "CUDA_ERROR_INVALID_VALUE", "hipErrorInvalidValue"},
    {Refusal::out_of_memory, 2, "CUDA_ERROR_OUT_OF_MEMORY", "hipErrorOutOfMemory"},
    {Refusal::not_started, 3, "CUDA_ERROR_NOT_INITIALIZED", "hipErrorNotInitialized"},
    {Refusal::no_context, 201, "CUDA_ERROR_INVALID_CONTEXT", "hipErrorInvalidContext"},
    {Refusal::invalid_handle, 400, "CUDA_ERROR_INVALID_HANDLE", "hipErrorInvalidHandle"},
    {Refusal::illegal_state, 401, "CUDA_ERROR_ILLEGAL_STATE", "hipErrorIllegalState"},
    {Refusal::not_ready, 600, "CUDA_ERROR_NOT_READY", "hipErrorNotReady"},
    {Refusal::fault, 700, "CUDA_ERROR_ILLEGAL_ADDRESS", "hipErrorIllegalAddress"},
    {Refusal::already_pinned, 712, "CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED",
     "hipErrorHostMemoryAlreadyRegistered"},
    {Refusal::not_pinned, 713, "CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED",
     "hipErrorHostMemoryNotRegistered"},
    {Refusal::capture_unsupported, 900, "CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED",
     "hipErrorStreamCaptureUnsupported"},
    {Refusal::capture_invalidated, 901, "CUDA_ERROR_STREAM_CAPTURE_INVALIDATED",
     "hipErrorStreamCaptureInvalidated"},
    {Refusal::capture_merge, 902, "CUDA_ERROR_STREAM_CAPTURE_MERGE", "hipErrorStreamCaptureMerge"},
    {Refusal::capture_unmatched, 903, "CUDA_ERROR_STREAM_CAPTURE_UNMATCHED",
     "hipErrorStreamCaptureUnmatched"},
    {Refusal::capture_unjoined, 904, "CUDA_ERROR_STREAM_CAPTURE_UNJOINED",
     "hipErrorStreamCaptureUnjoined"},
    {Refusal::capture_isolation, 905, "CUDA_ERROR_STREAM_CAPTURE_ISOLATION",
     "hipErrorStreamCaptureIsolation"},
    {Refusal::capture_implicit, 906, "CUDA_ERROR_STREAM_CAPTURE_IMPLICIT",
     "hipErrorStreamCaptureImplicit"},
    {Refusal::captured_event, 907, "CUDA_ERROR_CAPTURED_EVENT", "hipErrorCapturedEvent"},
    {Refusal::capture_wrong_thread, 908, "CUDA_ERROR_STREAM_CAPTURE_WRONG_THREAD",
     "hipErrorStreamCaptureWrongThread"},
};

struct Function {
  int device;
  Kernel kernel;
  std::size_t tier;
  bool is_loaded = true;
};

struct Loaded {
  std::mutex mutex;
  std::list<Function> functions;
};

inline thread_local int capture_mode = 0;

inline Queues& queues() { return the<Queues>(); }
inline Graphs& graphs() { return the<Graphs>(); }
inline Memory& memory() { return the<Memory>(); }

inline Handle handle_of(int device) { return reinterpret_cast<Handle>(std::intptr_t{device} + 1); }

inline unsigned memory_type_of(const Region& region) {
  constexpr unsigned memory_type_device = 2;
  return region.kind == Kind::device ? memory_type_device : gpu::memory_type_host;
}

inline void require(bool condition, const char* otherwise) {
  if (!condition) refuse(Refusal::invalid_value, otherwise);
}

// The vendors number modes and states as the core does.
inline CaptureMode mode_of(int mode) {
  require(mode >= 0 && mode <= gpu::capture_mode_relaxed, "there is no such capture mode");
  return static_cast<CaptureMode>(mode);
}

inline CaptureState capture_state_of(Handle stream) {
  const CaptureState state = queues().capture_state(current_device(), stream);
  if (state.status == CaptureState::implicit) throw Refusal(Refusal::capture_implicit);
  return state;
}

inline int current_for_unsafe_call() {
  const int device = current_device();
  queues().unsafe_call(mode_of(capture_mode));
  return device;
}

template <typename Call>
Result answer(std::string_view name, const Call& call) noexcept {
  try {
    enter(name);
    call();
    return gpu::result::success;
  } catch (const Refusal& refusal) {
    return std::ranges::find(codes, refusal.reason, &Code::reason)->result;
  } catch (const VendorCode& thrown) {
    return thrown.code;
  } catch (const std::bad_alloc&) {
    return gpu::result::out_of_memory;
  }
}

// By CUDA's names, after "cu".
namespace calls {

inline void ThreadExchangeStreamCaptureMode(int* mode) { std::swap(*mode, capture_mode); }

// No machine has a device there, so its NUMA node is unknown.
inline void DeviceGetPCIBusId(char* address, int room, int /*device*/) {
  constexpr char nowhere[] = "FFFF:FF:1F.7";
  require(std::cmp_greater_equal(room, sizeof nowhere), "there is no room for a PCI address");
  std::ranges::copy(nowhere, address);
}

inline void MemAlloc(Address* address, std::size_t bytes) {
  *address = memory().allocate(Kind::device, current_for_unsafe_call(), bytes);
}

inline void MemFree(Address address) {
  const int device = current_for_unsafe_call();
  memory().release(Kind::device, address);
  queues().await_device(device);
}

// A pool's handle is that of its device.
inline void MemPoolCreate(Handle* pool, const PoolProperties* properties) {
  require(settings().pools && properties->device == current_device(), "this pool cannot be made");
  *pool = handle_of(current_device());
}

// It is claimed until the stream has come to this point, so that no other can free it before.
inline void MemAllocFromPoolAsync(Address* address, std::size_t bytes, Handle pool, Handle stream) {
  const int device = current_device();
  require(pool == handle_of(current_device()), "a pool is not of the current device");
  *address = memory().allocate(Kind::device, device, bytes);
  queues().post(device, stream, {Work::Kind::uncapturable, {memory().find(*address)}});
}

inline void MemFreeAsync(Address address, Handle stream) {
  queues().post(current_device(), stream, {.kind = Work::Kind::uncapturable, .run = [address] {
                                             memory().release_to_pool(address);
                                           }});
}

inline void MemHostAlloc(void** data, std::size_t bytes, unsigned flags) {
  require((flags & gpu::host_portable) != 0, "memory is pinned for one device alone");
  *data =
      reinterpret_cast<void*>(memory().allocate(Kind::pinned, current_for_unsafe_call(), bytes));
}

inline void MemFreeHost(void* data) {
  current_for_unsafe_call();
  memory().release(Kind::pinned, gpu::address_of(data));
}

inline void MemHostRegister(void* data, std::size_t bytes, unsigned flags) {
  current_for_unsafe_call();
  require((flags & gpu::host_portable) != 0, "memory is pinned for one device alone");
  memory().pin(data, bytes);
}

inline void MemHostUnregister(void* data) {
  current_for_unsafe_call();
  memory().release(Kind::registered, gpu::address_of(data));
}

inline void StreamDestroy(Handle stream) { queues().destroy_stream(current_device(), stream); }

inline void StreamSynchronize(Handle stream) {
  queues().synchronize_stream(current_for_unsafe_call(), stream);
  memory().trim_pools();
}

inline void StreamWaitEvent(Handle stream, Handle event, unsigned flags) {
  require(flags == 0, "an external wait is not simulated");
  queues().wait(current_device(), stream, event);
}

inline void StreamIsCapturing(Handle stream, int* status) {
  *status = capture_state_of(stream).status;
}

inline void StreamBeginCapture(Handle stream, int mode) {
  queues().begin_capture(current_device(), stream, mode_of(mode));
}

inline void StreamEndCapture(Handle stream, Handle* graph) {
  *graph = nullptr;
  *graph = queues().end_capture(current_device(), stream);
}

inline void StreamGetCaptureInfo(Handle stream, int* status, const std::uint64_t* id, Handle* graph,
                                 const Handle** dependencies, const std::size_t* count) {
  require(id == nullptr && dependencies == nullptr && count == nullptr,
          "these facts of a capture are not simulated");
  const CaptureState state = capture_state_of(stream);
  *status = state.status;
  if (graph != nullptr) *graph = state.graph;
}

inline void UserObjectCreate(Handle* object, void* argument, HostFunction destroy,
                             unsigned references, unsigned flags) {
  require(references == 1 && flags == gpu::user_object_no_destructor_sync,
          "this kind of user object is not simulated");
  *object = the<UserObjects>().create([=] { destroy(argument); });
}

inline void UserObjectRelease(Handle object, unsigned references) {
  require(references == 1, "a user object has only one reference");
  the<UserObjects>().take(object);
}

inline void GraphRetainUserObject(Handle graph, Handle object, unsigned references,
                                  unsigned flags) {
  require(references == 1 && flags == gpu::user_object_move, "only a move is simulated");
  graphs().retain(graph, object);
}

inline void GraphDestroy(Handle graph) { graphs().destroy(graph); }

inline void GraphUpload(Handle executable, Handle stream) {
  graphs().upload(current_device(), executable, stream);
}

inline void GraphLaunch(Handle executable, Handle stream) {
  graphs().launch(current_device(), executable, stream);
}

inline void GraphExecDestroy(Handle executable) {
  current_device();
  graphs().destroy_executable(executable);
}

inline void EventDestroy(Handle event) {
  current_device();
  queues().destroy_event(event);
}

inline void EventRecord(Handle event, Handle stream) {
  queues().record(current_device(), event, stream);
}

// A module's handle is that of its device. Loading code waits for all work on the device, even for
// a collective that waits for another rank.
inline void ModuleLoadData(Handle* module, const void* image) {
  current_for_unsafe_call();
  require(image != nullptr, "a module has no image");
  queues().await_device(current_device());
  *module = handle_of(current_device());
}

inline void FindKernel(Handle* function, Handle module, const char* name) {
  const int device = current_device();
  require(module == handle_of(current_device()), "a module is not of the current device");
  const std::string_view whole = name;
  const Kernel kernel = find_kernel(whole.substr(0, whole.size() - 1));
  if (kernel == nullptr) throw VendorCode(not_found);
  const auto tier = static_cast<std::size_t>(whole.back() - '0');
  if (tier > gpu::value_tiers) throw VendorCode(not_found);
  const std::scoped_lock lock(the<Loaded>().mutex);
  *function = &the<Loaded>().functions.emplace_back(Function{device, kernel, tier});
}

inline void FuncLoad(Handle handle) {
  auto& function = *static_cast<Function*>(handle);
  if (function.is_loaded) return;
  queues().await_device(function.device);
  function.is_loaded = true;
}

inline void LaunchKernel(Handle handle, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                         unsigned block_x, unsigned block_y, unsigned block_z,
                         unsigned shared_bytes, Handle stream, void** arguments, void** extra) {
  FuncLoad(handle);
  const auto& [device, kernel, tier, is_loaded] = *static_cast<const Function*>(handle);
  require(device == current_device(), "a kernel is not of the current device");
  require(grid_x >= 1 && grid_x < (1U << 31) && grid_y >= 1 && grid_y < (1U << 16) && grid_z == 1,
          "a grid is empty or too large");
  require(block_x == gpu::block_threads && block_y == 1 && block_z == 1 && shared_bytes == 0 &&
              extra == nullptr,
          "a launch does not have the shape that its kernel was written for");
  kernel({device, stream, tier, grid_x, grid_y, arguments});
}

}  // namespace calls
}  // namespace headrace::sim
