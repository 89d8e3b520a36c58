#include "cuda/context.h"

#include <cstddef>
#include <iterator>

#include "cuda/driver.h"
#include "cuda/image.h"
#include "cuda/nvrtc.h"

namespace headrace::cuda {
namespace {

Platform describe_platform(const Driver& cu) {
  return {.calls = {.exchange_capture_mode = cu.ThreadExchangeStreamCaptureMode,
                    .allocate_pinned = cu.MemHostAlloc,
                    .free_pinned = cu.MemFreeHost,
                    .pin = cu.MemHostRegister,
                    .unpin = cu.MemHostUnregister,
                    .create_pool = cu.MemPoolCreate,
                    .create_stream = cu.StreamCreateWithPriority,
                    .destroy_stream = cu.StreamDestroy,
                    .synchronize_stream = cu.StreamSynchronize,
                    .capture_status = cu.StreamIsCapturing,
                    .begin_capture = cu.StreamBeginCapture,
                    .end_capture = cu.StreamEndCapture,
                    .capture_info = cu.StreamGetCaptureInfo,
                    .create_user_object = cu.UserObjectCreate,
                    .release_user_object = cu.UserObjectRelease,
                    .retain_user_object = cu.GraphRetainUserObject,
                    .instantiate = cu.GraphInstantiateWithFlags,
                    .destroy_graph = cu.GraphDestroy,
                    .upload_executable = cu.GraphUpload,
                    .launch_executable = cu.GraphLaunch,
                    .destroy_executable = cu.GraphExecDestroy,
                    .load_module = cu.ModuleLoadData,
                    .find_kernel = cu.ModuleGetFunction,
                    .load_kernel = cu.FuncLoad,
                    .launch_kernel = cu.LaunchKernel},
          .kernels = {.image = headrace_cuda_image,
                      .tiers = value_tiers,
                      .max_blocks = max_blocks,
                      .remedy = "Install NVRTC 12.4 or later for this driver's major version of "
                                "CUDA, or set HEADRACE_NVRTC to its path"},
          .instantiate_flags = instantiate_with_node_priorities};
}

const Platform& shared_platform() {
  static const Platform platform = describe_platform(driver());
  return platform;
}

// A device's primary context, which the frameworks use too. It is retained on first use and never
// released, since the last release would reset the device.
class PrimaryContext final : public Context {
 public:
  explicit PrimaryContext(int ordinal) : Context(shared_platform()), ordinal_(ordinal) {}

  Address allocate(std::size_t bytes) override {
    Address address = 0;
    cu_.MemAlloc(&address, bytes);
    return address;
  }
  void deallocate(Address address) override { cu_.MemFree(address); }
  Address allocate_on(Handle stream, std::size_t bytes) override {
    Address address = 0;
    cu_.MemAllocFromPoolAsync(&address, bytes, pool(), stream);
    return address;
  }
  void deallocate_on(Handle stream, Address address) override { cu_.MemFreeAsync(address, stream); }

  bool is_pinned(Address begin, std::size_t bytes) override {
    unsigned type = 0;
    Address on_device = 0;
    Address start = 0;
    std::size_t size = 0;
    int attributes[] = {pointer_memory_type, pointer_device_address, pointer_range_start,
                        pointer_range_size};
    void* values[] = {&type, &on_device, &start, &size};
    cu_.PointerGetAttributes(std::size(attributes), attributes, values, begin);

    // Write-combined memory has another address on the device, where the kernels would not look.
    if (type != memory_type_host || (maps_host_ && on_device != begin)) return false;
    const auto holds = [&](Address at) {
      return at - start <= size && bytes <= size - (at - start);
    };
    return holds(begin) || holds(on_device);
  }
  [[nodiscard]] bool maps_host() const noexcept override { return maps_host_; }
  Address mapped(Address pinned) override { return pinned; }

  void copy(Handle stream, Address dst, Address src, std::size_t bytes) override {
    cu_.MemcpyAsync(dst, src, bytes, stream);
  }
  bool copy_rows(Handle stream, const Rows& rows) override {
    const Copy2D copy{.src = {.address = rows.src, .pitch = rows.src_pitch},
                      .dst = {.address = rows.dst, .pitch = rows.dst_pitch},
                      .width = rows.width,
                      .height = rows.height};
    return cu_.Memcpy2DAsync.unless(result::invalid_value, &copy, stream);
  }

  Handle create_event() override {
    Handle event = nullptr;
    cu_.EventCreate(&event, event_blocking_sync | event_disable_timing);
    return event;
  }
  void destroy_event(Handle event) override { cu_.EventDestroy(event); }
  void record(Handle event, Handle stream, bool /*capturing*/) override {
    cu_.EventRecord(event, stream);
  }
  void wait(Handle stream, Handle event) override { cu_.StreamWaitEvent(stream, event, 0); }
  bool has_ended(Handle event) override { return cu_.EventQuery.unless(result::not_ready, event); }
  void synchronize(Handle event) override { cu_.EventSynchronize(event); }

 private:
  void prepare() override {
    if (handle_ != nullptr) return;
    Handle retained = nullptr;
    cu_.DeviceGet(&device_, ordinal_);
    maps_host_ = has(can_use_host_pointer);
    cu_.DevicePrimaryCtxRetain(&retained, device_);
    handle_ = retained;
  }
  // The driver keeps a stack of contexts, so `restore` only pops and needs no value.
  std::optional<int> make_current() override {
    Handle before = nullptr;
    cu_.CtxGetCurrent(&before);
    if (before == handle_) return std::nullopt;
    cu_.CtxPushCurrent(handle_);
    return 0;
  }
  void restore(int /*before*/) override {
    Handle popped = nullptr;
    cu_.CtxPopCurrent(&popped);
  }
  void get_pci_address(char* address, int room) override {
    cu_.DeviceGetPCIBusId(address, room, device_);
  }
  std::optional<int> pool_location() override {
    return has(memory_pools_supported) ? std::optional(device_) : std::nullopt;
  }

  const void* compile_kernels() override {
    const int major = value_of(compute_capability_major);
    return cuda::compile_kernels((10 * major) + value_of(compute_capability_minor)).data();
  }

  [[nodiscard]] bool has(int attribute) const { return value_of(attribute) != 0; }
  [[nodiscard]] int value_of(int attribute) const {
    int value = 0;
    cu_.DeviceGetAttribute(&value, attribute, device_);
    return value;
  }

  const Driver& cu_ = driver();
  int ordinal_;
  int device_ = 0;
  Handle handle_ = nullptr;
  bool maps_host_ = false;
};

}  // namespace

Context& context_of(std::int32_t device) {
  return context_among<PrimaryContext>(driver().devices, device);
}

}  // namespace headrace::cuda
