// Implements the function table of backend.h on top of a vendor's contexts.
#pragma once

#include <algorithm>
#include <exception>
#include <memory>
#include <string>
#include <tuple>

#include "gpu/batches.h"
#include "gpu/context.h"
#include "gpu/graphs.h"
#include "headrace/backend.h"

namespace headrace::gpu {

// Builds a vendor's table. `library()` must start the vendor's library, and return an object whose
// `devices` is their number.
template <Context& (*context_of)(int32_t), auto library>
class Table {
 public:
  static constexpr hr_backend named(const char* name) {
    return {
        .size = sizeof(hr_backend),
        .abi = HR_BACKEND_ABI,
        .name = name,
        .last_error = [] { return last_failure().c_str(); },
        .device_count = [](int32_t* count) { return guarded([&] { *count = library().devices; }); },

        .allocate =
            [](int32_t device, size_t bytes, void** data) {
              return on_device(device, [&](Context& context) {
                *data = pointer_to(context.allocate(std::max<size_t>(bytes, 1)));
              });
            },
        .deallocate =
            [](int32_t device, void* data) {
              return on_device(device,
                               [&](Context& context) { context.deallocate(address_of(data)); });
            },
        .pin =
            [](int32_t device, void* data, size_t bytes) {
              return on_device(device, [&](Context& context) {
                context.calls().pin(data, bytes, host_portable | host_device_map);
              });
            },
        .unpin =
            [](int32_t device, void* data) {
              return on_device(device, [&](Context& context) { context.calls().unpin(data); });
            },
        .is_pinned =
            [](int32_t device, const void* data, size_t bytes, int32_t* pinned) {
              return guarded([&] {
                Context& context = context_of(device);
                context.enter_without_kernels(
                    [&] { *pinned = context.is_pinned(address_of(data), bytes); });
              });
            },

        .stream_create =
            [](int32_t device, int32_t priority, hr_stream* stream) {
              return on_device(device, [&](Context& context) {
                context.calls().create_stream(stream, stream_non_blocking, priority);
              });
            },
        .stream_destroy =
            [](int32_t device, hr_stream stream) {
              return on_device(device,
                               [&](Context& context) { context.calls().destroy_stream(stream); });
            },
        .stream_synchronize =
            [](int32_t device, hr_stream stream) {
              return outside_capture(device, stream, [&](Context& context) {
                context.calls().synchronize_stream(stream);
              });
            },
        .stream_wait =
            [](int32_t device, hr_stream stream, hr_event event) {
              return on_stream(device, stream,
                               [&](Context& context) { context.wait(stream, event); });
            },

        .event_create =
            [](int32_t device, hr_event* event) {
              return on_device(device, [&](Context& context) { *event = context.create_event(); });
            },
        .event_destroy =
            [](int32_t device, hr_event event) {
              return on_device(device, [&](Context& context) { context.destroy_event(event); });
            },
        .event_record =
            [](int32_t device, hr_event event, hr_stream stream) {
              return on_device(device, [&](Context& context) {
                context.record(event, stream, is_capturing(context, stream));
              });
            },
        .event_synchronize =
            [](int32_t device, hr_event event) {
              return on_device(device, [&](Context& context) { context.synchronize(event); });
            },

        .copy =
            [](int32_t device, hr_stream stream, hr_direction, void* dst, const void* src,
               size_t bytes) {
              return on_stream(device, stream, [&](Context& context) {
                if (bytes > 0) context.copy(stream, address_of(dst), address_of(src), bytes);
              });
            },

        .event_query = event_query,
        .copy_boxes =
            [](int32_t device, hr_stream stream, hr_direction direction, const hr_box* boxes,
               size_t count) {
              return on_stream(device, stream, [&](Context& context) {
                copy_boxes(context, stream, direction, {boxes, count});
              });
            },
        .fingerprint =
            [](int32_t device, hr_stream stream, const hr_span* spans, size_t count,
               uint64_t* sums) {
              return outside_capture(device, stream, [&](Context& context) {
                fingerprint(context, stream, {spans, count}, sums);
              });
            },
        .call = nullptr,
        .allocate_on =
            [](int32_t device, hr_stream stream, size_t bytes, void** data) {
              return outside_capture(device, stream, [&](Context& context) {
                *data = pointer_to(context.allocate_on(stream, std::max<size_t>(bytes, 1)));
              });
            },
        .deallocate_on =
            [](int32_t device, hr_stream stream, void* data) {
              return outside_capture(device, stream, [&](Context& context) {
                context.deallocate_on(stream, address_of(data));
              });
            },

        .is_capturing =
            [](int32_t device, hr_stream stream, int32_t* capturing) {
              return on_device(
                  device, [&](Context& context) { *capturing = is_capturing(context, stream); });
            },
        .capture_begin =
            [](int32_t device, hr_stream stream) {
              return on_device(device, [&](Context& context) { begin_capture(context, stream); });
            },
        .capture_retain = capture_retain,
        .capture_end =
            [](int32_t device, hr_stream stream, hr_graph* graph) {
              return on_device(device,
                               [&](Context& context) { *graph = end_capture(context, stream); });
            },
        .graph_launch =
            [](int32_t device, hr_graph graph, hr_stream stream) {
              return outside_capture(device, stream, [&](Context& context) {
                context.calls().launch_executable(graph, stream);
              });
            },
        .graph_destroy =
            [](int32_t device, hr_graph graph) {
              return on_device(
                  device, [&](Context& context) { context.calls().destroy_executable(graph); });
            },
        .numa_node =
            [](int32_t device) {
              // A failure also gives -1, since the answer is only a hint.
              int32_t node = -1;
              std::ignore =
                  on_device(device, [&](Context& context) { node = context.numa_node(); });
              return node;
            },
        .hash =
            [](int32_t device, hr_stream stream, const hr_span* spans, size_t count,
               hr_hash* hashes) {
              return outside_capture(device, stream, [&](Context& context) {
                hash(context, stream, {spans, count}, hashes);
              });
            },
    };
  }

 private:
  template <typename Work>
  static hr_status on_device(int32_t device, const Work& work) noexcept {
    return guarded([&] {
      Context& context = context_of(device);
      context.enter([&] { work(context); });
    });
  }

  // Runs work that a capture can record. The query throws before the legacy default stream can
  // break a capture.
  template <typename Work>
  static hr_status on_stream(int32_t device, hr_stream stream, const Work& work) noexcept {
    return on_device(device, [&](Context& context) {
      std::ignore = is_capturing(context, stream);
      work(context);
    });
  }

  template <typename Work>
  static hr_status outside_capture(int32_t device, hr_stream stream, const Work& work) noexcept {
    return on_device(device, [&](Context& context) {
      refuse_capture(context, stream);
      work(context);
    });
  }

  static hr_status event_query(int32_t device, hr_event event) {
    bool ready = false;
    const hr_status status =
        on_device(device, [&](Context& context) { ready = context.has_ended(event); });
    return status == HR_OK && !ready ? HR_NOT_READY : status;
  }

  static hr_status capture_retain(int32_t device, hr_stream stream, void (*release)(void*),
                                  void* argument) {
    struct DestructorCallback {
      DestructorCallback() = default;
      DestructorCallback(const DestructorCallback&) = delete;
      DestructorCallback& operator=(const DestructorCallback&) = delete;
      ~DestructorCallback() {
        if (function != nullptr) function(argument);
      }

      void (*function)(void*) = nullptr;
      void* argument = nullptr;
    };
    return guarded([&] {
      const auto callback = std::make_shared<DestructorCallback>();
      Context& context = context_of(device);
      context.enter([&] { keep_with_capture(context, stream, callback); });
      // The callback is set last, since it must not run if this call fails.
      callback->function = release;
      callback->argument = argument;
    });
  }
};

}  // namespace headrace::gpu
