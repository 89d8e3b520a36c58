// Kunlunxin's runtime over the simulator. The old flavour is the same code, linked so that it does
// not export the calls that came later.
#include <cstdint>
#include <cstring>
#include <utility>

#include "sim/core/engine.h"
#include "sim/core/memory.h"
#include "sim/core/queues.h"
#include "sim/core/rules.h"
#include "sim/gpu/current_device.h"

namespace headrace::sim {
namespace {

using Handle = void*;
using Kind = Region::Kind;

// Written apart from the back end's, so that a slip in either shows.
constexpr int device_to_host = 0;
constexpr int host_to_device = 1;
constexpr int device_to_device = 2;
constexpr int made_up_fault = 799;

thread_local int chosen_device = 0;

Queues& queues() { return the<Queues>(); }

std::uintptr_t address_of(const void* data) { return reinterpret_cast<std::uintptr_t>(data); }

void require(bool condition, const char* otherwise) {
  if (!condition) refuse(Refusal::invalid_value, otherwise);
}

void check_kind(const void* dst, const void* src, int kind) {
  const auto is_on_device = [](const void* data) {
    const Region region = the<Memory>().describe(address_of(data));
    return region.bytes > 0 && region.kind == Kind::device;
  };
  require(kind >= device_to_host && kind <= device_to_device, "there is no such kind of copy");
  require(is_on_device(dst) == (kind != device_to_host) &&
              is_on_device(src) == (kind != host_to_device),
          "a copy's kind does not fit its ends");
}

int code_of(Refusal::Reason reason) {
  if (reason == Refusal::out_of_memory) return 705;
  if (reason == Refusal::not_ready) return 600;
  return reason == Refusal::fault ? made_up_fault : 707;
}

// Errors are negated or not, by the seed.
template <typename Call>
int answer(const char* name, const Call& call) noexcept {
  const int sign = settings().seed % 2 == 0 ? 1 : -1;
  try {
    enter(name);
    call();
    return 0;
  } catch (const VendorCode& thrown) {
    return sign * thrown.code;
  } catch (const Refusal& refusal) {
    return sign * code_of(refusal.reason);
  }
}

}  // namespace

int current_device() {
  queues().throw_if_faulted(chosen_device);
  return chosen_device;
}

extern "C" {

int xpu_device_count(int* count) {
  return answer(__func__, [&] {
    forbid_forks();
    *count = settings().devices;
  });
}

int xpu_current_device(int* device) {
  return answer(__func__, [&] { *device = chosen_device; });
}

int xpu_set_device(int device) {
  return answer(__func__, [&] {
    require(device >= 0 && device < settings().devices, "there is no such device");
    chosen_device = device;
  });
}

int xpu_malloc(void** data, std::uint64_t bytes, int kind) {
  return answer(__func__, [&] {
    require(kind == 0, "only main memory is simulated");
    *data = reinterpret_cast<void*>(the<Memory>().allocate(Kind::device, current_device(), bytes));
  });
}

// Nothing says that this waits for the device, so here it does not.
int xpu_free(void* data) {
  return answer(__func__, [&] {
    require(the<Memory>().describe(address_of(data)).device == current_device(),
            "memory is freed on another device");
    the<Memory>().release(Kind::device, address_of(data));
  });
}

int xpu_host_register(void* data, std::uint64_t bytes, unsigned flags) {
  return answer(__func__, [&] {
    require(flags == 0, "registering takes no flags");
    the<Memory>().pin(data, bytes);
  });
}

int xpu_host_unregister(void* data) {
  return answer(__func__, [&] { the<Memory>().release(Kind::registered, address_of(data)); });
}

// It follows no stream, not even the default one, and takes pageable memory.
int xpu_memcpy(void* dst, const void* src, std::uint64_t bytes, int kind) {
  return answer(__func__, [&] {
    check_kind(dst, src, kind);
    Claims claims(current_device(), Claims::By::engine);
    std::byte* to = claims.add(address_of(dst), bytes);
    std::memcpy(to, claims.add(address_of(src), bytes), bytes);
  });
}

int xpu_memcpy_async(void* dst, const void* src, std::uint64_t bytes, int kind, Handle stream) {
  return answer(__func__, [&] {
    check_kind(dst, src, kind);
    copy_rows(current_device(), stream, {address_of(dst), address_of(src), bytes});
  });
}

// There are no priorities.
int xpu_stream_create(Handle* stream) {
  return answer(__func__, [&] { *stream = queues().create_stream(current_device(), false, 0); });
}

int xpu_stream_destroy(Handle stream) {
  return answer(__func__, [&] { queues().destroy_stream(current_device(), stream); });
}

int xpu_stream_wait_event(Handle stream, Handle event) {
  return answer(__func__, [&] { queues().wait(current_device(), stream, event); });
}

int xpu_wait(Handle stream) {
  return answer(__func__, [&] { queues().synchronize_stream(current_device(), stream); });
}

int xpu_event_create(Handle* event) {
  return answer(__func__, [&] { *event = queues().create_event(current_device()); });
}

int xpu_event_destroy(Handle event) {
  return answer(__func__, [&] { queues().destroy_event(event); });
}

int xpu_event_record(Handle event, Handle stream) {
  return answer(__func__, [&] { queues().record(current_device(), event, stream); });
}

int xpu_event_wait(Handle event) {
  return answer(__func__, [&] { queues().synchronize_event(event); });
}

int xpu_event_query(Handle event) {
  return answer(__func__, [&] { queues().query_event(event); });
}

}  // extern "C"
}  // namespace headrace::sim
