// The per-device state that the CUDA and HIP back ends share.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "base/errors.h"
#include "gpu/calls.h"
#include "gpu/launcher.h"

namespace headrace::gpu {

// The calls and kernels that are the same for all of a vendor's devices.
struct Platform {
  Calls calls;
  Kernels kernels;
  std::uint64_t instantiate_flags;
};

// The arguments of a 2-D copy by a copy engine.
struct Rows {
  Address dst;
  std::size_t dst_pitch;
  Address src;
  std::size_t src_pitch;
  std::size_t width;
  std::size_t height;
};

// The state of one device. Its virtual functions are all that CUDA and HIP do differently.
class Context {
 public:
  explicit Context(const Platform& platform) noexcept : platform_(platform) {}
  Context(const Context&) = delete;
  Context& operator=(const Context&) = delete;
  virtual ~Context() = default;

  // Calls `work` with this device current and the thread's capture mode relaxed, so that none of
  // our calls breaks a capture that the framework has begun. After a device fault, every later call
  // throws. The first call loads the kernels, so they are loaded before any of our collectives is
  // queued.
  template <typename Work>
  void enter(const Work& work) {
    enter_without_kernels([&] {
      if (!loaded_.load(std::memory_order_acquire)) load_kernels();
      work();
    });
  }

  // Works like `enter`, but does not load the kernels, which may wait for the device. Queries use
  // it.
  template <typename Work>
  void enter_without_kernels(const Work& work) {
    if (lost_.load(std::memory_order_acquire)) throw Failure(HR_DEVICE_LOST, fault_);
    try {
      if (!opened_.load(std::memory_order_acquire)) open();
      Current current(*this);
      work();
      current.leave();
    } catch (const Failure& failure) {
      if (failure.status() == HR_DEVICE_LOST) mark_lost(failure);
      throw;
    }
  }

  // The remaining functions may be called only inside `enter`.

  [[nodiscard]] const Platform& platform() const noexcept { return platform_; }
  [[nodiscard]] const Calls& calls() const noexcept { return platform_.calls; }
  // If the kernels could not be loaded, `launcher` returns null and `require_launcher` throws the
  // reason.
  [[nodiscard]] Launcher* launcher() noexcept { return launcher_ ? &*launcher_ : nullptr; }
  Launcher& require_launcher();
  // Returns our own memory pool, since a framework may have told the default pool to keep freed
  // memory. It throws HR_UNAVAILABLE if the device cannot have a pool.
  Handle pool();
  // Returns the device's NUMA node as Linux reports it, which is -1 on a machine with only one
  // node.
  int numa_node();

  virtual Address allocate(std::size_t bytes) = 0;
  virtual void deallocate(Address address) = 0;
  virtual Address allocate_on(Handle stream, std::size_t bytes) = 0;
  virtual void deallocate_on(Handle stream, Address address) = 0;

  virtual bool is_pinned(Address begin, std::size_t bytes) = 0;
  // `maps_host` says whether kernels can reach all pinned memory. If so, `mapped` gives the address
  // that they use.
  [[nodiscard]] virtual bool maps_host() const noexcept = 0;
  virtual Address mapped(Address pinned) = 0;

  virtual void copy(Handle stream, Address dst, Address src, std::size_t bytes) = 0;
  // Returns false if the vendor does not accept these pitches.
  virtual bool copy_rows(Handle stream, const Rows& rows) = 0;

  virtual Handle create_event() = 0;
  virtual void destroy_event(Handle event) = 0;
  virtual void record(Handle event, Handle stream, bool capturing) = 0;
  virtual void wait(Handle stream, Handle event) = 0;
  virtual bool has_ended(Handle event) = 0;
  virtual void synchronize(Handle event) = 0;

 private:
  // Makes the device current and relaxes the thread's capture mode, for as long as it lives.
  class Current {
   public:
    explicit Current(Context& context);
    Current(const Current&) = delete;
    Current& operator=(const Current&) = delete;
    ~Current();

    // Restores the thread's state, as the destructor does, but throws if that fails.
    void leave();

   private:
    Context& context_;
    std::optional<int> before_;
    // This holds the thread's own mode in the meantime.
    int mode_ = capture_mode_relaxed;
  };

  // Runs before the device is first made current, and again if that attempt failed.
  virtual void prepare() {}
  // Makes the device current, and returns what `restore` needs. It returns nothing if the device
  // was already current.
  virtual std::optional<int> make_current() = 0;
  virtual void restore(int before) = 0;
  // Returns the vendor's number for the device, or nothing if it has no memory pools.
  virtual std::optional<int> pool_location() = 0;
  // Compiles the kernels for this device, when those of the build cannot be loaded. It returns
  // their image, or null if the vendor cannot compile at run time.
  virtual const void* compile_kernels() { return nullptr; }
  // Writes a string such as "0000:1B:00.0".
  virtual void get_pci_address(char* address, int room) = 0;

  void open();
  void load_kernels();
  // Marks the device as lost, and throws its first fault.
  [[noreturn]] void mark_lost(const Failure& failure);

  const Platform& platform_;
  // This guards opening the device, marking it as lost, and creating the pool.
  std::mutex mutex_;
  std::atomic<bool> opened_ = false;
  std::mutex loading_mutex_;
  // This is true once loading the kernels has been tried, even if it failed.
  std::atomic<bool> loaded_ = false;
  std::atomic<bool> lost_ = false;
  std::string fault_;
  Handle pool_ = nullptr;
  std::optional<Launcher> launcher_;
  std::string why_no_launcher_;
};

// Runs `work`, and returns the message of its failure, if any. A lost device still throws.
template <typename Work>
std::optional<std::string> tolerate(const Work& work) {
  try {
    work();
  } catch (const Failure& failure) {
    if (failure.status() == HR_DEVICE_LOST) throw;
    return failure.what();
  }
  return std::nullopt;
}

// Returns the context of one of a vendor's devices. The first call makes a context for each
// ordinal.
template <typename VendorContext>
Context& context_among(int devices, std::int32_t device) {
  // The contexts are never destroyed: our threads may outlive static objects, and the vendor's
  // library may shut down before them.
  static const auto* const all = [devices] {
    auto* contexts = new std::vector<Context*>;
    for (int i = 0; i < devices; ++i) contexts->push_back(new VendorContext(i));
    return contexts;
  }();
  if (device < 0 || device >= devices)
    throw Failure(HR_FAILED, text("there is no GPU ", device, "; this process sees ", devices));
  return *(*all)[static_cast<std::size_t>(device)];
}

}  // namespace headrace::gpu
