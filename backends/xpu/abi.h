// The part that we use of Kunlunxin's runtime, libxpurt. Every call gives an int, which is 0 on
// success.
#pragma once

#include <cstdint>

namespace headrace::xpu {

using Handle = void*;  // of a stream or an event

// NOLINTBEGIN(performance-enum-size): the sizes are the vendor's.
enum class CopyKind : int { to_host = 0, from_host = 1, within_device = 2 };
enum class MemoryKind : int { main = 0 };
// NOLINTEND(performance-enum-size)

// The runtime may return any of these codes negated.
namespace result {
inline constexpr int not_ready = 600;
inline constexpr int invalid_device = 701;
inline constexpr int out_of_memory = 705;
inline constexpr int invalid_parameter = 707;
inline constexpr int unsupported = 712;
inline constexpr int timeout = 715;
inline constexpr int busy = 716;
}  // namespace result

// X(name after "xpu_", parameters...)
#define HEADRACE_XPU_CALLS(X)                            \
  X(device_count, int*)                                  \
  X(current_device, int*)                                \
  X(set_device, int)                                     \
  X(malloc, void**, std::uint64_t, MemoryKind)           \
  X(free, void*)                                         \
  X(memcpy, void*, const void*, std::uint64_t, CopyKind) \
  X(stream_create, Handle*)                              \
  X(stream_destroy, Handle)                              \
  X(stream_wait_event, Handle, Handle)                   \
  X(wait, Handle)                                        \
  X(event_create, Handle*)                               \
  X(event_destroy, Handle)                               \
  X(event_record, Handle, Handle)                        \
  X(event_wait, Handle)

// An older runtime may lack these calls.
#define HEADRACE_XPU_OPTIONAL_CALLS(X)                                 \
  X(host_register, void*, std::uint64_t, unsigned)                     \
  X(host_unregister, void*)                                            \
  X(memcpy_async, void*, const void*, std::uint64_t, CopyKind, Handle) \
  X(event_query, Handle)

}  // namespace headrace::xpu
