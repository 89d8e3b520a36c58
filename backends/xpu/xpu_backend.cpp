#include <exception>

#include "base/errors.h"
#include "base/process.h"
#include "gpu/table.h"
#include "runtime/builtin_backends.h"
#include "xpu/library.h"
#include "xpu/pins.h"

namespace headrace {
namespace xpu {
namespace {

using gpu::guarded;

// Runs `work` with `device` current, and then restores the thread's current device, which belongs
// to the framework.
template <typename Work>
hr_status on_device(int32_t device, const Work& work) noexcept {
  return guarded([&] {
    const Library& xpu = library();
    int before = 0;
    xpu.current_device(&before);
    if (before == device) return work(xpu);
    xpu.set_device(device);
    const auto failure = attempt([&] { work(xpu); });
    const int restored = xpu.set_device.unchecked(before);
    if (failure) std::rethrow_exception(failure);
    check(xpu.set_device.name, restored);
  });
}

// Implements an entry of the table as one call of the runtime, with the same arguments.
template <auto call, typename... Arguments>
hr_status forward(int32_t device, Arguments... arguments) noexcept {
  return on_device(device, [&](const Library& xpu) { (xpu.*call)(arguments...); });
}

CopyKind kind_of(hr_direction direction) {
  if (direction == HR_WITHIN_DEVICE) return CopyKind::within_device;
  return direction == HR_TO_HOST ? CopyKind::to_host : CopyKind::from_host;
}

hr_status copy(int32_t device, hr_stream stream, hr_direction direction, void* dst, const void* src,
               size_t bytes) {
  return on_device(device, [&](const Library& xpu) {
    if (bytes == 0) return;
    if (xpu.queues_copies()) return xpu.memcpy_async(dst, src, bytes, kind_of(direction), stream);
    xpu.wait(stream);
    xpu.memcpy(dst, src, bytes, kind_of(direction));
  });
}

int32_t copy_blocks(int32_t /*device*/) {
  bool blocks = false;
  // A failure is ignored here, since the copy itself will report it.
  guarded([&] { blocks = !library().queues_copies(); });
  return blocks ? 1 : 0;
}

hr_status event_query(int32_t device, hr_event event) {
  bool is_pending = false;
  const hr_status status = on_device(device, [&](const Library& xpu) {
    if (!xpu.event_query.exists()) throw Failure(HR_UNAVAILABLE, "this runtime has no event query");
    const int code = xpu.event_query.unchecked(event);
    is_pending = code == result::not_ready || code == result::busy || code == result::timeout;
    if (!is_pending) check(xpu.event_query.name, code);
  });
  return is_pending ? HR_NOT_READY : status;
}

// Waits for the stream before destroying it, since the vendor does not say what becomes of queued
// work.
hr_status stream_destroy(int32_t device, hr_stream stream) {
  return on_device(device, [&](const Library& xpu) {
    const int waited = xpu.wait.unchecked(stream);
    xpu.stream_destroy(stream);
    check(xpu.wait.name, waited);
  });
}

constexpr hr_backend table{
    .size = sizeof(hr_backend),
    .abi = HR_BACKEND_ABI,
    .name = "xpu",
    .last_error = [] { return gpu::last_failure().c_str(); },
    .device_count = [](int32_t* count) { return guarded([&] { *count = library().devices; }); },

    .allocate =
        [](int32_t device, size_t bytes, void** data) {
          return forward<&Library::malloc>(device, data, bytes, MemoryKind::main);
        },
    .deallocate = forward<&Library::free>,
    .pin =
        [](int32_t device, void* data, size_t bytes) {
          return on_device(device, [&](const Library&) { per_process<Pins>().add(data, bytes); });
        },
    .unpin =
        [](int32_t device, void* data) {
          return on_device(device, [&](const Library&) { per_process<Pins>().remove(data); });
        },
    .is_pinned =
        [](int32_t, const void* data, size_t bytes, int32_t* pinned) {
          return guarded([&] { *pinned = per_process<Pins>().cover(data, bytes) ? 1 : 0; });
        },

    .stream_create =
        [](int32_t device, int32_t /*priority*/, hr_stream* stream) {
          return forward<&Library::stream_create>(device, stream);
        },
    .stream_destroy = stream_destroy,
    .stream_synchronize = forward<&Library::wait>,
    .stream_wait = forward<&Library::stream_wait_event>,

    .event_create = forward<&Library::event_create>,
    .event_destroy = forward<&Library::event_destroy>,
    .event_record = forward<&Library::event_record>,
    .event_synchronize = forward<&Library::event_wait>,

    .copy = copy,

    .event_query = event_query,
    .copy_boxes = nullptr,
    .fingerprint = nullptr,
    .call = nullptr,
    .copy_blocks = copy_blocks,
};

}  // namespace
}  // namespace xpu

constinit const hr_backend xpu_backend = xpu::table;

}  // namespace headrace
