#include "hip/context.h"

#include <cstddef>

#include "hip/events.h"
#include "hip/image.h"
#include "hip/limits.h"
#include "hip/runtime.h"

namespace headrace::hip {
namespace {

Platform describe_platform(const Runtime& hip) {
  return {.calls = {.exchange_capture_mode = hip.ThreadExchangeStreamCaptureMode,
                    .allocate_pinned = hip.HostMalloc,
                    .free_pinned = hip.HostFree,
                    .pin = hip.HostRegister,
                    .unpin = hip.HostUnregister,
                    .create_pool = hip.MemPoolCreate,
                    .create_stream = hip.StreamCreateWithPriority,
                    .destroy_stream = hip.StreamDestroy,
                    .synchronize_stream = hip.StreamSynchronize,
                    .capture_status = hip.StreamIsCapturing,
                    .begin_capture = hip.StreamBeginCapture,
                    .end_capture = hip.StreamEndCapture,
                    .capture_info = hip.StreamGetCaptureInfo_v2,
                    .create_user_object = hip.UserObjectCreate,
                    .release_user_object = hip.UserObjectRelease,
                    .retain_user_object = hip.GraphRetainUserObject,
                    .instantiate = hip.GraphInstantiateWithFlags,
                    .destroy_graph = hip.GraphDestroy,
                    .upload_executable = hip.GraphUpload,
                    .launch_executable = hip.GraphLaunch,
                    .destroy_executable = hip.GraphExecDestroy,
                    .load_module = hip.ModuleLoadData,
                    .find_kernel = hip.ModuleGetFunction,
                    .launch_kernel = hip.ModuleLaunchKernel},
          .kernels = {.image = headrace_hip_image,
                      .tiers = fitting_tiers,
                      .max_blocks = max_blocks,
                      .remedy = "Put amdclang++ on the path and install headrace again; for a GPU "
                                "other than gfx90a, gfx942 or gfx950, also set "
                                "CMAKE_ARGS=-DHEADRACE_HIP_ARCHITECTURES=<its name>"},
          // HIP does not honour the flag that keeps the priorities of a graph's nodes.
          .instantiate_flags = 0};
}

const Platform& shared_platform() {
  static const Platform platform = describe_platform(runtime());
  return platform;
}

// HIP has deprecated contexts, so a thread names its device instead.
class DeviceContext final : public Context {
 public:
  explicit DeviceContext(int device) : Context(shared_platform()), device_(device) {}

  Address allocate(std::size_t bytes) override {
    void* data = nullptr;
    hip_.Malloc(&data, bytes);
    return address_of(data);
  }
  void deallocate(Address address) override { hip_.Free(pointer_to(address)); }
  Address allocate_on(Handle stream, std::size_t bytes) override {
    void* data = nullptr;
    hip_.MallocFromPoolAsync(&data, bytes, pool(), stream);
    return address_of(data);
  }
  void deallocate_on(Handle stream, Address address) override {
    hip_.FreeAsync(pointer_to(address), stream);
  }

  // Compares the starts of the allocations that hold the first and last byte, since some releases
  // give an allocation's size in only 32 bits.
  bool is_pinned(Address begin, std::size_t bytes) override {
    // HIP reports pageable memory as an invalid value.
    const auto ask = [this](void* answer, int attribute, Address at) {
      return hip_.PointerGetAttribute.unless(result::invalid_value, answer, attribute,
                                             pointer_to(at));
    };
    unsigned type = 0;
    Address first = 0;
    Address last = 0;
    return ask(&type, pointer_memory_type, begin) && type == memory_type_host &&
           ask(&first, pointer_range_start, begin) &&
           ask(&last, pointer_range_start, bytes == 0 ? begin : begin + bytes - 1) && first == last;
  }
  [[nodiscard]] bool maps_host() const noexcept override { return true; }
  // Registered memory often lies at another address on the device.
  Address mapped(Address pinned) override {
    void* on_device = nullptr;
    hip_.HostGetDevicePointer(&on_device, pointer_to(pinned), 0);
    return address_of(on_device);
  }

  void copy(Handle stream, Address dst, Address src, std::size_t bytes) override {
    hip_.MemcpyAsync(pointer_to(dst), pointer_to(src), bytes, copy_by_address, stream);
  }
  bool copy_rows(Handle stream, const Rows& rows) override {
    return hip_.Memcpy2DAsync.unless(result::invalid_pitch, pointer_to(rows.dst), rows.dst_pitch,
                                     pointer_to(rows.src), rows.src_pitch, rows.width, rows.height,
                                     copy_by_address, stream);
  }

  Handle create_event() override { return Events::create(); }
  void destroy_event(Handle event) override { events_.destroy(event); }
  void record(Handle event, Handle stream, bool capturing) override {
    events_.record(event, stream, capturing);
  }
  void wait(Handle stream, Handle event) override { events_.wait(stream, event); }
  bool has_ended(Handle event) override { return events_.has_ended(event); }
  void synchronize(Handle event) override { events_.synchronize(event); }

 private:
  std::optional<int> make_current() override {
    int before = 0;
    hip_.GetDevice(&before);
    if (before == device_) return std::nullopt;
    hip_.SetDevice(device_);
    return before;
  }
  void restore(int before) override { hip_.SetDevice(before); }
  void get_pci_address(char* address, int room) override {
    hip_.DeviceGetPCIBusId(address, room, device_);
  }
  std::optional<int> pool_location() override {
    int supported = 0;
    hip_.DeviceGetAttribute(&supported, memory_pools_supported, device_);
    return supported != 0 ? std::optional(device_) : std::nullopt;
  }

  const Runtime& hip_ = runtime();
  int device_;
  Events events_;
};

}  // namespace

Context& context_of(std::int32_t device) {
  return context_among<DeviceContext>(runtime().devices, device);
}

}  // namespace headrace::hip
