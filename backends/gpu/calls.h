// Checked calls into a vendor's library, and the list of calls that CUDA and HIP have in common.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <new>
#include <span>
#include <stdexcept>
#include <string>
#include <tuple>

#include "base/errors.h"
#include "gpu/abi.h"
#include "headrace/backend.h"

namespace headrace::gpu {

// The exception that a back end throws internally. Its table turns it into an hr_status.
class Failure : public std::runtime_error {
 public:
  Failure(hr_status status, const std::string& message)
      : std::runtime_error(message), status_(status) {}

  [[nodiscard]] hr_status status() const noexcept { return status_; }

 private:
  hr_status status_;
};

template <typename... Parts>
[[noreturn]] void unavailable(const Parts&... parts) {
  throw Failure(HR_UNAVAILABLE, text(parts...));
}

// Returns the message of this thread's last failure.
inline std::string& last_failure() noexcept {
  thread_local std::string message;
  return message;
}

// Runs `work`, and turns an exception into a status and a message.
template <typename Work>
hr_status guarded(const Work& work) noexcept {
  try {
    work();
    return HR_OK;
  } catch (const Failure& failure) {
    last_failure() = failure.what();
    return failure.status();
  } catch (const std::bad_alloc&) {
    last_failure() = "out of memory";
    return HR_OUT_OF_MEMORY;
  } catch (const std::exception& error) {
    last_failure() = error.what();
    return HR_FAILED;
  }
}

// Converts a vendor's result to a status. `sticky` lists the results after which a device is
// unusable.
inline hr_status status_of(Result result, std::span<const Result> sticky) {
  if (std::ranges::count(sticky, result) > 0) return HR_DEVICE_LOST;
  return result == result::out_of_memory ? HR_OUT_OF_MEMORY : HR_FAILED;
}

// A vendor's functions for handling a result other than success.
struct Errors {
  Failure (*explain)(const char* call, Result result);
  // Clears the thread's last error, if the vendor keeps one, so that the framework does not see it.
  void (*forget)();
};

// One function of a vendor's library.
template <typename... Parameters>
struct Call {
  const char* name = nullptr;
  const Errors* errors = nullptr;
  Result (*unchecked)(Parameters...) = nullptr;

  // Makes the call, and throws unless it succeeds.
  void operator()(Parameters... arguments) const {
    std::ignore = unless(result::success, arguments...);
  }
  // Makes the call, and returns false if it gives the result `expected`. Any other failure throws.
  [[nodiscard]] bool unless(Result expected, Parameters... arguments) const {
    const Result result = unchecked(arguments...);
    if (result == result::success) return true;
    errors->forget();
    if (result != expected) throw errors->explain(name, result);
    return false;
  }
};

// The calls that have the same parameters and meaning in CUDA and HIP.
struct Calls {
  Call<int*> exchange_capture_mode;
  Call<void**, std::size_t, unsigned> allocate_pinned;
  Call<void*> free_pinned;
  Call<void*, std::size_t, unsigned> pin;
  Call<void*> unpin;
  Call<Handle*, const PoolProperties*> create_pool;
  Call<Handle*, unsigned, int> create_stream;
  Call<Handle> destroy_stream;
  Call<Handle> synchronize_stream;
  Call<Handle, int*> capture_status;
  Call<Handle, int> begin_capture;
  Call<Handle, Handle*> end_capture;
  Call<Handle, int*, std::uint64_t*, Handle*, const Handle**, std::size_t*> capture_info;
  Call<Handle*, void*, HostFunction, unsigned, unsigned> create_user_object;
  Call<Handle, unsigned> release_user_object;
  Call<Handle, Handle, unsigned, unsigned> retain_user_object;
  Call<Handle*, Handle, std::uint64_t> instantiate;
  Call<Handle> destroy_graph;
  Call<Handle, Handle> upload_executable;
  Call<Handle, Handle> launch_executable;
  Call<Handle> destroy_executable;
  Call<Handle*, const void*> load_module;
  Call<Handle*, Handle, const char*> find_kernel;
  // This is set only for a vendor that may load a kernel lazily, after it has been found.
  Call<Handle> load_kernel{};
  Call<Handle, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, Handle, void**,
       void**>
      launch_kernel;
};

}  // namespace headrace::gpu
