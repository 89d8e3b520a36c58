// The types and constants that are the same in CUDA's and HIP's ABIs. Each back end's abi_check.cpp
// checks them against its vendor's headers.
#pragma once

#include <cstdint>

namespace headrace::gpu {

using Result = int;
// A handle is a context, stream, event, pool, module, function, graph or user object.
using Handle = void*;
// An address is in the unified address space.
using Address = std::uint64_t;
using HostFunction = void (*)(void*);

namespace result {
inline constexpr Result success = 0;
inline constexpr Result invalid_value = 1;
inline constexpr Result out_of_memory = 2;
inline constexpr Result capture_implicit = 906;
}  // namespace result

inline constexpr int capture_mode_relaxed = 2;
inline constexpr int capture_status_none = 0;
inline constexpr int capture_status_active = 1;
inline constexpr unsigned user_object_no_destructor_sync = 1;
inline constexpr unsigned user_object_move = 1;
inline constexpr unsigned stream_non_blocking = 1;
inline constexpr unsigned event_disable_timing = 2;
inline constexpr unsigned host_portable = 1;
inline constexpr unsigned host_device_map = 2;
inline constexpr unsigned memory_type_host = 1;

struct PoolProperties {
  int allocation_type = 1;  // resident
  int handle_types = 0;     // not shared with other processes
  int location_type = 1;    // a device
  int device = 0;
  std::uint64_t defaults[9]{};
};

inline Address address_of(const void* pointer) { return reinterpret_cast<Address>(pointer); }
inline void* pointer_to(Address address) { return reinterpret_cast<void*>(address); }

}  // namespace headrace::gpu
