#include <cstdlib>
#include <memory>
#include <new>
#include <span>
#include <utility>
#include <vector>

#include "gpu/calls.h"
#include "host/host_stream.h"
#include "runtime/builtin_backends.h"
#include "simd/kernels.h"
#include "transfer/host_copy.h"

namespace headrace {
namespace {

using gpu::guarded;
using host::HostStream;

constexpr std::align_val_t alignment{64};

// Each record makes a new signal, so a wait stays bound to the record that it saw.
struct HostEvent {
  std::shared_ptr<host::Signal> latest;
};

HostStream& stream_of(hr_stream stream) { return *static_cast<HostStream*>(stream); }

// Queues a job on a stream. The null stream is the calling thread, so there the job runs at once.
template <typename Job>
void post(hr_stream stream, Job job) {
  stream == nullptr ? job() : stream_of(stream).post(std::move(job));
}

std::shared_ptr<host::Signal> mark(hr_stream stream) {
  auto signal = std::make_shared<host::Signal>();
  post(stream, [signal] { signal->raise(); });
  return signal;
}

std::shared_ptr<host::Signal>& signal_of(hr_event event) {
  return static_cast<HostEvent*>(event)->latest;
}

// Runs `work(items)` in stream order. If the work is queued, it gets a copy of the items.
template <typename Item, typename Work>
hr_status on_stream(hr_stream stream, std::span<const Item> items, const Work& work) {
  return guarded([&] {
    if (stream == nullptr) return work(items);
    stream_of(stream).post([work, kept = std::vector(items.begin(), items.end())] { work(kept); });
  });
}

hr_status copy_boxes(int32_t /*device*/, hr_stream stream, hr_direction /*direction*/,
                     const hr_box* boxes, size_t count) {
  return on_stream(stream, std::span(boxes, count), &copy_on_host);
}

}  // namespace

// NOLINTNEXTLINE(bugprone-throwing-static-initialization): it is constant
constinit const hr_backend host_backend{
    .size = sizeof(hr_backend),
    .abi = HR_BACKEND_ABI,
    .name = "cpu",
    .last_error = [] { return gpu::last_failure().c_str(); },
    .device_count = [](int32_t* count) { return guarded([&] { *count = 1; }); },

    .allocate =
        [](int32_t, size_t bytes, void** data) {
          *data = operator new(bytes, alignment, std::nothrow);
          return guarded([&] {
            if (*data == nullptr) throw std::bad_alloc();
          });
        },
    .deallocate = [](int32_t,
                     void* data) { return guarded([&] { operator delete(data, alignment); }); },
    .pin = [](int32_t, void*, size_t) { return HR_OK; },
    .unpin = [](int32_t, void*) { return HR_OK; },
    .is_pinned = [](int32_t, const void*, size_t,
                    int32_t* pinned) { return guarded([&] { *pinned = 1; }); },

    .stream_create =
        [](int32_t, int32_t priority, hr_stream* stream) {
          return guarded([&] { *stream = new HostStream(priority); });
        },
    .stream_destroy = [](int32_t,
                         hr_stream stream) { return guarded([&] { delete &stream_of(stream); }); },
    .stream_synchronize = [](int32_t,
                             hr_stream stream) { return guarded([&] { mark(stream)->wait(); }); },
    .stream_wait =
        [](int32_t, hr_stream stream, hr_event event) {
          return guarded([&] { post(stream, [signal = signal_of(event)] { signal->wait(); }); });
        },

    .event_create = [](int32_t,
                       hr_event* event) { return guarded([&] { *event = new HostEvent; }); },
    .event_destroy =
        [](int32_t, hr_event event) {
          return guarded([&] { delete static_cast<HostEvent*>(event); });
        },
    .event_record =
        [](int32_t, hr_event event, hr_stream stream) {
          return guarded([&] { signal_of(event) = mark(stream); });
        },
    .event_synchronize = [](int32_t,
                            hr_event event) { return guarded([&] { signal_of(event)->wait(); }); },

    .copy =
        [](int32_t device, hr_stream stream, hr_direction direction, void* dst, const void* src,
           size_t bytes) {
          const hr_box box{dst, src, bytes, 0, {}, {}, {}};
          return copy_boxes(device, stream, direction, &box, 1);
        },

    .event_query = [](int32_t,
                      hr_event event) { return signal_of(event)->raised() ? HR_OK : HR_NOT_READY; },
    .copy_boxes = copy_boxes,
    .fingerprint =
        [](int32_t, hr_stream stream, const hr_span* spans, size_t count, uint64_t* sums) {
          return on_stream(stream, std::span(spans, count), [sums](std::span<const hr_span> batch) {
            for (size_t i = 0; i < batch.size(); ++i) {
              sums[i] = simd::kernels().fingerprint(batch[i].data, batch[i].bytes, 0);
            }
          });
        },
    .call =
        [](int32_t, hr_stream stream, void (*function)(void*), void* argument) {
          return guarded([&] { post(stream, [=] { function(argument); }); });
        },
    .hash =
        [](int32_t, hr_stream stream, const hr_span* spans, size_t count, hr_hash* hashes) {
          return on_stream(stream, std::span(spans, count),
                           [hashes](std::span<const hr_span> batch) {
                             for (size_t i = 0; i < batch.size(); ++i) {
                               hashes[i] = simd::kernels().hash(batch[i].data, batch[i].bytes, 0);
                             }
                           });
        },
};

}  // namespace headrace
