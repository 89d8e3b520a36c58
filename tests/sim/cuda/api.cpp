// The CUDA driver's ABI over the simulator. All calls are reached through cuGetProcAddress_v2.
#include <algorithm>
#include <atomic>
#include <limits>
#include <mutex>
#include <set>
#include <string_view>
#include <vector>

#include "cuda/abi.h"
#include "sim/core/engine.h"
#include "sim/gpu/calls.h"

namespace headrace::sim {
namespace {

using cuda::Copy2D;

constexpr int driver_version = 13000;
constexpr int most_urgent = -5;

struct Retained {
  std::mutex mutex;
  std::set<Handle> contexts;
};

std::atomic<bool> started = false;
thread_local std::vector<Handle> context_stack;

int valid(int device) {
  if (!started) refuse(Refusal::not_started, "a call comes before cuInit");
  require(device >= 0 && device < settings().devices, "there is no such device");
  return device;
}

// A context's handle is one more than its device.
int current() {
  if (context_stack.empty()) refuse(Refusal::no_context, "no context is current");
  const auto device = static_cast<int>(cuda::address_of(context_stack.back())) - 1;
  queues().throw_if_faulted(device);
  return device;
}

}  // namespace

// The calls, by their names after "cu".
namespace calls {
namespace {

void GetErrorName(Result result, const char** name) {
  const auto* code = std::ranges::find(codes, result, &Code::result);
  if (code == std::end(codes)) throw Refusal(Refusal::invalid_value);
  *name = code->cuda_name;
}

void GetErrorString(Result /*result*/, const char** meaning) { *meaning = "simulated"; }

void Init(unsigned flags) {
  require(flags == 0, "cuInit takes no flags");
  forbid_forks();
  if (settings().devices == 0) throw VendorCode(no_device);
  started = true;
}

void DeviceGetCount(int* count) {
  valid(0);
  *count = settings().devices;
}

void DeviceGet(int* device, int ordinal) { *device = valid(ordinal); }

void DeviceGetAttribute(int* value, int attribute, int device) {
  valid(device);
  if (attribute == cuda::compute_capability_major || attribute == cuda::compute_capability_minor) {
    *value = attribute == cuda::compute_capability_major ? 9 : 0;
    return;
  }
  const bool of_pools = attribute == cuda::memory_pools_supported;
  require(of_pools || attribute == cuda::can_use_host_pointer, "this attribute is not simulated");
  *value = of_pools ? settings().pools : settings().maps_host;
}

void DevicePrimaryCtxRetain(Handle* context, int device) {
  *context = handle_of(valid(device));
  const std::scoped_lock lock(the<Retained>().mutex);
  the<Retained>().contexts.insert(*context);
}

void CtxGetCurrent(Handle* context) {
  *context = context_stack.empty() ? nullptr : context_stack.back();
}

void CtxPushCurrent(Handle context) {
  const std::scoped_lock lock(the<Retained>().mutex);
  require(the<Retained>().contexts.contains(context), "a context is used before it is retained");
  context_stack.push_back(context);
}

void CtxPopCurrent(Handle* context) {
  if (context_stack.empty()) refuse(Refusal::no_context, "there is no context to pop");
  *context = context_stack.back();
  context_stack.pop_back();
}

// NOLINTNEXTLINE(readability-non-const-parameter): the vendor's signature
void PointerGetAttributes(unsigned count, int* attributes, void** values, Address address) {
  current();
  const Region region = memory().describe(address);
  const unsigned type = memory_type_of(region);
  const bool moved = region.kind == Kind::registered && !settings().maps_host;
  for (unsigned i = 0; i < count; ++i) {
    auto* wide = static_cast<std::uint64_t*>(values[i]);
    if (attributes[i] == cuda::pointer_memory_type) {
      *static_cast<unsigned*>(values[i]) = region.bytes == 0 ? 0 : type;
    } else if (attributes[i] == cuda::pointer_device_address) {
      *wide = region.bytes == 0 ? 0 : address + (moved ? moved_by : 0);
    } else if (attributes[i] == cuda::pointer_range_start) {
      *wide = region.address;
    } else {
      require(attributes[i] == cuda::pointer_range_size, "this pointer attribute is not simulated");
      *wide = region.bytes;
    }
  }
}

// Under lazy loading a kernel may stay unloaded until cuFuncLoad or its first launch.
void ModuleGetFunction(Handle* function, Handle module, const char* name) {
  FindKernel(function, module, name);
  static_cast<Function*>(*function)->is_loaded = false;
}

void StreamCreateWithPriority(Handle* stream, unsigned flags, int priority) {
  *stream = queues().create_stream(current(), (flags & cuda::stream_non_blocking) == 0,
                                   std::clamp(priority, most_urgent, 0));
}

void GraphInstantiateWithFlags(Handle* executable, Handle graph, std::uint64_t flags) {
  current();
  require((flags & ~cuda::instantiate_with_node_priorities) == 0, "these flags are not simulated");
  *executable = graphs().instantiate(graph, flags != 0);
}

void EventCreate(Handle* event, unsigned flags) {
  require((flags & cuda::event_blocking_sync) != 0, "waiting for this event would spin");
  *event = queues().create_event(current());
}

void EventQuery(Handle event) {
  current_for_unsafe_call();
  queues().query_event(event);
}

void EventSynchronize(Handle event) {
  current_for_unsafe_call();
  queues().synchronize_event(event);
}

void MemcpyAsync(Address dst, Address src, std::size_t bytes, Handle stream) {
  copy_rows(current(), stream, {dst, src, bytes});
}

void Memcpy2DAsync(const Copy2D* copy, Handle stream) {
  for (const Copy2D::End& end : {copy->dst, copy->src}) {
    require(end.memory_type == cuda::memory_type_unified && end.x == 0 && end.y == 0,
            "this kind of 2-D copy is not simulated");
    require(end.pitch >= copy->width && end.pitch <= std::numeric_limits<std::int32_t>::max(),
            "a 2-D copy has a pitch out of range");
  }
  copy_rows(current(), stream,
            {copy->dst.address, copy->src.address, copy->width, copy->height, copy->dst.pitch,
             copy->src.pitch});
}

}  // namespace
}  // namespace calls

namespace {

template <typename... Parameters>
void* entry_point(auto generic) {
  return reinterpret_cast<void*>(static_cast<Result (*)(Parameters...)>(generic));
}

void* find_call(std::string_view wanted, int wanted_version) {
#define HEADRACE_OFFER(name, version, ...)                            \
  if (wanted == "cu" #name && wanted_version == (version)) {          \
    return entry_point<__VA_ARGS__>([](auto... arguments) -> Result { \
      return answer("cu" #name, [&] { calls::name(arguments...); });  \
    });                                                               \
  }
  HEADRACE_CUDA_CALLS(HEADRACE_OFFER)
  HEADRACE_OPTIONAL_CUDA_CALLS(HEADRACE_OFFER)
#undef HEADRACE_OFFER
  return nullptr;
}

}  // namespace

int current_device() { return current(); }

extern "C" Result cuGetProcAddress_v2(const char* name, void** function, int version,
                                      std::uint64_t flags, int* status) {
  return answer("cuGetProcAddress", [&] {
    require(version <= driver_version, "a call is asked for above the driver's version");
    require(flags == cuda::legacy_stream_symbols, "the meaning of the null stream is left open");
    *function = find_call(name, version);
    if (status != nullptr) *status = *function == nullptr;
  });
}

}  // namespace headrace::sim
