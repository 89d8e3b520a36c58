#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "core/fail.h"
#include "gpu/calls.h"
#include "gpu/launcher.h"

namespace headrace::gpu {

// What is the same for all of a vendor's devices.
struct Platform {
  Calls calls;
  Kernels kernels;
  std::uint64_t instantiate_flags;
};

// Rows of bytes for a copy engine.
struct Rows {
  Address dst;
  std::size_t dst_pitch;
  Address src;
  std::size_t src_pitch;
  std::size_t width;
  std::size_t height;
};

// One device. Its virtual functions are all that CUDA and HIP do differently.
class Context {
 public:
  explicit Context(const Platform& platform) noexcept : platform_(platform) {}
  Context(const Context&) = delete;
  Context& operator=(const Context&) = delete;
  virtual ~Context() = default;

  // Calls `work` with this device current and the thread's capture mode relaxed, so that no call of
  // ours breaks a capture that the framework has begun. Remembers a fault. The first call loads the
  // kernels, so they are there before any collective of ours is queued.
  template <typename Work>
  void enter(const Work& work) {
    enter_without_kernels([&] {
      if (!loaded_.load(std::memory_order_acquire)) load_kernels();
      work();
    });
  }

  // The same for a query, which must not wait for the device as loading the kernels may.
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

  // The rest is for use inside `enter`.

  [[nodiscard]] const Platform& platform() const noexcept { return platform_; }
  [[nodiscard]] const Calls& calls() const noexcept { return platform_.calls; }
  // Null if the kernels could not be loaded; the second throws the reason instead.
  [[nodiscard]] Launcher* launcher() noexcept { return launcher_ ? &*launcher_ : nullptr; }
  Launcher& require_launcher();
  // Ours, since a framework may have told the default one to keep what is freed. Throws
  // HR_UNAVAILABLE if the device cannot have one.
  Handle pool();
  // Asks Linux, which gives -1 if the machine has only one node.
  int numa_node();

  virtual Address allocate(std::size_t bytes) = 0;
  virtual void deallocate(Address address) = 0;
  virtual Address allocate_on(Handle stream, std::size_t bytes) = 0;
  virtual void deallocate_on(Handle stream, Address address) = 0;

  virtual bool is_pinned(Address begin, std::size_t bytes) = 0;
  // Whether kernels reach all pinned memory, and if so, at which address.
  [[nodiscard]] virtual bool maps_host() const noexcept = 0;
  virtual Address mapped(Address pinned) = 0;

  virtual void copy(Handle stream, Address dst, Address src, std::size_t bytes) = 0;
  // False if the vendor does not take these pitches.
  virtual bool copy_rows(Handle stream, const Rows& rows) = 0;

  virtual Handle create_event() = 0;
  virtual void destroy_event(Handle event) = 0;
  virtual void record(Handle event, Handle stream, bool capturing) = 0;
  virtual void wait(Handle stream, Handle event) = 0;
  virtual bool has_ended(Handle event) = 0;
  virtual void synchronize(Handle event) = 0;

 private:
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
    int mode_ = capture_mode_relaxed;  // the thread's own
  };

  // Comes before the device is first made current, and again if opening failed.
  virtual void prepare() {}
  // Gives what `restore` needs, unless the device was current already.
  virtual std::optional<int> make_current() = 0;
  virtual void restore(int before) = 0;
  // The vendor's number for the device, if it has memory pools.
  virtual std::optional<int> pool_location() = 0;
  // Compiles the kernels for this device, when those of the build cannot be loaded. Gives their
  // image, or null if the vendor has no way to.
  virtual const void* compile_kernels() { return nullptr; }
  // Writes a string such as "0000:1B:00.0".
  virtual void get_pci_address(char* address, int room) = 0;

  void open();
  void load_kernels();
  // Throws the first fault.
  [[noreturn]] void mark_lost(const Failure& failure);

  const Platform& platform_;
  std::mutex mutex_;  // for opening, losing and the pool
  std::atomic<bool> opened_ = false;
  std::mutex loading_mutex_;
  std::atomic<bool> loaded_ = false;  // whether that has been tried
  std::atomic<bool> lost_ = false;
  std::string fault_;
  Handle pool_ = nullptr;
  std::optional<Launcher> launcher_;
  std::string why_no_launcher_;
};

// Gives the reason why `work` failed, unless that is a fault.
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

// One of a vendor's contexts, which are made from their ordinals.
template <typename VendorContext>
Context& context_among(int devices, std::int32_t device) {
  // Never destroyed: our threads may outlive static objects, and the vendor may go before them.
  static const auto* const all = [devices] {
    auto* contexts = new std::vector<Context*>;
    for (int i = 0; i < devices; ++i) contexts->push_back(new VendorContext(i));
    return contexts;
  }();
  if (device < 0 || device >= devices) throw Failure(HR_FAILED, text("there is no GPU ", device));
  return *(*all)[static_cast<std::size_t>(device)];
}

}  // namespace headrace::gpu
