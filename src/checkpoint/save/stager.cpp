#include "checkpoint/save/stager.h"

#include <algorithm>
#include <utility>

#include "base/errors.h"
#include "checkpoint/save/stall.h"
#include "simd/kernels.h"
#include "storage/storage.h"
#include "trace/timeline.h"
#include "transfer/batched_copy.h"
#include "transfer/box.h"

namespace headrace {
namespace {

constexpr std::size_t usual_chunk_bytes = 1 << 20;
// Below this, waking helpers takes longer than the copy.
constexpr std::size_t parallel_bytes = 16 << 20;

std::byte* place_of(const Staged& staged, const Stored& stored, std::size_t begin) {
  return staged.block->data() + (stored.begin + begin - staged.slice.begin);
}

}  // namespace

void prepare_to_read(const Layout& layout, std::span<const DeviceUse> uses) {
  for (const DeviceUse& use : uses) {
    if (use.offload == nullptr && use.buffer == nullptr) continue;
    if (use.offload != nullptr && use.offload->device() == use.stream.device()) continue;
    fail(Kind::invalid, "the save's use of ", use.stream.device().name(),
         " needs a stream of that device as its `offload`");
  }
  std::vector<Range> all;
  for (const Stored& stored : layout.stored()) {
    const Device device = stored.tensor.device;
    if (device.is_host()) {
      all.push_back(stored.tensor.range());
    } else if (std::ranges::none_of(
                   uses, [&](const DeviceUse& use) { return use.stream.device() == device; })) {
      fail(Kind::invalid, "'", stored.key, "' is on ", device.name(),
           ", but the save was given no stream of that device");
    }
  }
  for (const Task& writer : conflicts(std::move(all), {})) writer.wait();
}

Snapshot::Snapshot(Layout layout, std::span<const DeviceUse> uses,
                   const CheckpointerOptions& options, SaveResources& resources,
                   std::optional<std::size_t> staged_beside)
    : layout_(std::move(layout)),
      owners_(layout_.take_owners()),
      pool_(resources.staging.pool()),
      shares_owners_(staged_beside > 0 && !owners_.empty()) {
  std::size_t bytes = 0;
  for (const Stored& stored : layout_.stored()) bytes += stored.tensor.bytes();
  const bool may_use_buffers = resources.staging.is_ready_for(bytes, staged_beside.value_or(0));
  for (DeviceUse use : uses) {
    const Device device = use.stream.device();
    const auto is_there = [&](const Stored& stored) { return stored.tensor.device == device; };
    if (device.is_host() || std::ranges::count(devices_, device, &DeviceSnapshot::device) > 0 ||
        std::ranges::none_of(layout_.stored(), is_there)) {
      continue;
    }
    if (use.buffer != nullptr && !may_use_buffers) use.spare_bytes = 0;
    devices_.emplace_back(layout_.stored(), use, options.snapshot,
                          use.offload != nullptr ? *use.offload : resources.offload_stream(device));
  }
  layout_.arrange();
  block_bytes_ = devices_.empty() ? resources.staging.host_block_bytes()
                                  : resources.staging.pinned_block_bytes(bytes);
  cut_slices(options.memory_budget, staged_beside);
  if (!devices_.empty()) order_slices();
}

void Snapshot::cut_slices(std::optional<std::size_t> budget,
                          std::optional<std::size_t> staged_beside) {
  chunk_bytes_ = std::min(block_bytes_, usual_chunk_bytes);

  for (const Slice& slice : layout_.slices(chunk_bytes_, block_bytes_)) {
    (slice.at_call ? at_call_ : later_).slices.push_back(slice);
    staging_bytes_ += Pool::charge(block_bytes_for(slice));
  }
  std::size_t needed = staging_bytes_ + staged_beside.value_or(0);
  // Where slices fall varies with the spare memory, and a lower budget would unpin blocks, or drop
  // those of the snapshot that is still to come.
  if (!devices_.empty() || staged_beside) needed = std::max(needed, pool_->budget());
  pool_->set_budget(std::min(needed, budget.value_or(needed)));
  fits_at_once_ = devices_.empty() && !staged_beside && needed <= budget.value_or(needed);
  for (const FileLayout& file : layout_.files()) {
    checksums_.emplace_back((file.bytes + chunk_bytes_ - 1) / chunk_bytes_);
  }
}

// The fence waits for the slices with the caller's own tensors, so those go before our copies.
void Snapshot::order_slices() {
  const auto has_on_device = [this](const Slice& slice, Timing timing) {
    bool found = false;
    layout_.for_each_in(slice.file, slice.begin, slice.end, [&](const Stored& stored, auto, auto) {
      found = found || (!stored.tensor.device.is_host() && stored.timing == timing);
    });
    return found;
  };
  std::vector<Slice> copied;
  Queue& first =
      std::ranges::any_of(devices_, &DeviceSnapshot::uses_buffer) ? queued_at_call_ : later_;
  for (const Slice& slice : std::exchange(later_.slices, {})) {
    if (has_on_device(slice, Timing::by_fence)) {
      first.slices.push_back(slice);
    } else {
      (has_on_device(slice, Timing::any_time) ? copied : later_.slices).push_back(slice);
    }
  }
  first.slices.insert(first.slices.end(), copied.begin(), copied.end());
}

std::size_t Snapshot::block_bytes_for(const Slice& slice) const {
  // Pinned blocks are all of one size: evicting one to make room would wait for the device.
  return devices_.empty() ? round_up(slice.end - slice.begin, io_alignment) : block_bytes_;
}

void Snapshot::take(SaveResources& resources, const Sink& sink,
                    const std::shared_ptr<const void>& holds) {
  const auto start_copiers = [&](Queue& queue, std::size_t count) {
    for (std::size_t i = 0; i < count; ++i) {
      copying_.push_back(
          submit(resources.copiers[i],
                 {.run = [this, &queue, sink] { work_off(queue, sink); }, .holds = holds}));
    }
  };

  std::size_t urgent_bytes = 0;
  for (const Slice& slice : at_call_.slices) urgent_bytes += slice.end - slice.begin;
  start_copiers(at_call_, std::min(resources.copiers.size(), urgent_bytes / parallel_bytes));
  failure_ = attempt([&] { work_off(at_call_, sink); });
  for (const Task& task : copying_) task.settle();
  for (DeviceSnapshot& device : devices_) device.hold_back(device.callers_stream(), save_stall);

  // Helpers pay only where there are blocks left to pin.
  const bool lacks_blocks = pool_->idle_bytes() < queued_at_call_.slices.size() * block_bytes_;
  start_copiers(queued_at_call_, lacks_blocks ? resources.copiers.size() : 0);
  if (!failure_) failure_ = attempt([&] { work_off(queued_at_call_, sink); });
  for (const Task& task : copying_) task.settle();
  for (DeviceSnapshot& device : devices_) device.return_buffer();

  start_copiers(later_, std::min<std::size_t>(resources.background_copiers, later_.slices.size()));
  const Stream& first = resources.copiers.front();
  queued_ = submit(first, {.run =
                               [this, &staging = resources.staging] {
                                 for (const Task& task : copying_) task.settle();
                                 // This save may have reused blocks that the next needs at once.
                                 if (devices_.empty()) return;
                                 attempt([&] { staging.fill(devices_.front().device()); });
                               },
                           .holds = holds});
  taken_ = submit(first, {.run =
                              [this] {
                                for (DeviceSnapshot& device : devices_) device.settle();
                                const Owners dropped = std::exchange(owners_, {});
                                check_guards();
                              },
                          .holds = holds});

  const auto fenced_on_host = [](const Stored& stored) {
    return stored.timing == Timing::by_fence && stored.tensor.device.is_host();
  };
  if (std::ranges::any_of(layout_.stored(), fenced_on_host) ||
      (shares_owners_ && devices_.empty())) {
    fence_ = taken_;
  } else if (std::ranges::any_of(devices_, &DeviceSnapshot::needs_fence)) {
    fence_ = queued_;
  }
}

void Snapshot::check_guards() const {
  for (const Stored& stored : layout_.stored()) {
    if (stored.guard == nullptr || stored.guard->is_intact()) continue;
    fail(Kind::torn, "'", stored.key,
         "' lost its write guard while it was being saved, as it does ",
         "to torch._lazy_clone; wait for the save before such a call");
  }
}

void Snapshot::work_off(Queue& queue, const Sink& sink) {
  for (std::size_t i = queue.next++; i < queue.slices.size(); i = queue.next++) {
    sink(stage(queue.slices[i]));
  }
}

Staged Snapshot::stage(const Slice& slice) {
  const auto acquire = [&] {
    const timeline::Span span("get staging memory");
    // Even a slice on the host gets a pinned block, which the next save may use for another.
    return pool_->acquire(block_bytes_for(slice),
                          devices_.empty() ? Device() : devices_.front().device());
  };
  Staged staged{slice, acquire()};
  const auto begin = std::chrono::steady_clock::now();
  std::byte* data = staged.block->data();
  std::fill(data + (slice.end - slice.begin),
            data + round_up(slice.end - slice.begin, io_alignment), std::byte{});

  bool on_host = true;
  layout_.for_each_in(slice.file, slice.begin, slice.end, [&](const Stored& stored, auto, auto) {
    on_host = on_host && stored.tensor.device.is_host();
  });
  on_host ? gather_on_host(staged) : gather_from_devices(staged);
  copy_nanoseconds_ += std::chrono::nanoseconds(std::chrono::steady_clock::now() - begin).count();
  return staged;
}

void Snapshot::gather_on_host(const Staged& staged) {
  const Slice& slice = staged.slice;
  const timeline::Span span("snapshot", slice.end - slice.begin);
  std::vector<simd::Run> runs;
  std::vector<const Stored*> origins;  // of each run
  std::vector<hr_box> strided;
  std::vector<Tensor> sources;  // these hold off writers until the chunk is copied
  for (std::size_t from = slice.begin; from < slice.end; from += chunk_bytes_) {
    runs.clear();
    origins.clear();
    strided.clear();
    sources.clear();
    const auto add_run = [&](const Stored& stored, std::size_t begin, std::size_t end) {
      const Tensor& tensor = sources.emplace_back(stored.read());
      if (tensor.is_row_major()) {
        runs.push_back({static_cast<const std::byte*>(tensor.data) + begin, end - begin});
      } else {
        runs.push_back({place_of(staged, stored, begin), end - begin});
        Box::row_major(tensor).pack(begin, end, place_of(staged, stored, begin), strided);
      }
      if (stored.parameter) runs.back().scan_as = tensor.dtype;
      origins.push_back(&stored);
    };
    layout_.for_each_in(slice.file, from, std::min(from + chunk_bytes_, slice.end), add_run);
    copy_now(strided, false);
    checksums_[slice.file][from / chunk_bytes_] = simd::kernels().gather(
        staged.block->data() + (from - slice.begin), runs.data(), runs.size());
    for (std::size_t i = 0; i < runs.size(); ++i) {
      if (runs[i].has_nan) note_nan(*origins[i]);
    }
  }
}

void Snapshot::note_nan(const Stored& stored) noexcept {
  std::size_t first = first_with_nan_;
  while (stored.index < first && !first_with_nan_.compare_exchange_weak(first, stored.index)) {
  }
}

void Snapshot::gather_from_devices(Staged& staged) {
  const Slice& slice = staged.slice;
  const timeline::Span span("queue snapshot");
  std::vector<Tensor> sources;  // these hold off writers until the host's part is copied
  bool reads_live = false;
  const auto boxes_from = [&](Device device) {
    std::vector<hr_box> boxes;
    reads_live = false;
    const auto add = [&](const Stored& stored, std::size_t begin, std::size_t end) {
      if (stored.tensor.device != device) return;
      reads_live = reads_live || stored.timing != Timing::any_time;
      const Tensor& tensor = sources.emplace_back(stored.read());
      Box::row_major(tensor).pack(begin, end, place_of(staged, stored, begin), boxes);
    };
    layout_.for_each_in(slice.file, slice.begin, slice.end, add);
    return boxes;
  };
  copy_now(boxes_from(Device()), false);
  sources.clear();
  for (DeviceSnapshot& device : devices_) {
    if (auto boxes = boxes_from(device.device()); !boxes.empty()) {
      staged.arrivals.push_back(
          device.offload(std::move(boxes), staged.block, slice.end - slice.begin, reads_live));
    }
  }
}

void Snapshot::inspect(const Staged& staged) {
  if (staged.arrivals.empty()) return;
  const Slice& slice = staged.slice;
  const timeline::Span span("checksum", slice.end - slice.begin);
  for (std::size_t from = slice.begin; from < slice.end; from += chunk_bytes_) {
    const std::size_t to = std::min(from + chunk_bytes_, slice.end);
    checksums_[slice.file][from / chunk_bytes_] =
        simd::kernels().checksum(staged.block->data() + (from - slice.begin), to - from);
    layout_.for_each_in(slice.file, from, to, [&](const Stored& stored, auto begin, auto end) {
      const std::byte* data = place_of(staged, stored, begin);
      for (DeviceSnapshot& device : devices_) device.witness(stored, begin, end, data);
      if (stored.parameter && simd::kernels().has_nan(data, end - begin, stored.tensor.dtype)) {
        note_nan(stored);
      }
    });
  }
}

bool Snapshot::fence_ready(std::chrono::nanoseconds timeout) const {
  return fence_.settle_for(timeout);
}

void Snapshot::fence(std::span<const Stream> streams) {
  stall_host(fence_, fence_stall);
  for (DeviceSnapshot& device : devices_) {
    if (!device.needs_fence()) continue;
    bool ordered = false;
    for (const Stream& stream : streams) {
      if (stream.device() != device.device()) continue;
      device.hold_back(stream, fence_stall);
      ordered = true;
    }
    if (!ordered) device.hold_back(device.callers_stream(), fence_stall);
  }
}

void Snapshot::settle() {
  taken_.settle();
  for (DeviceSnapshot& device : devices_) device.release_memory();
}

void Snapshot::verify() const {
  if (failure_) std::rethrow_exception(failure_);
  for (const Task& task : copying_) task.wait();
  taken_.wait();
  for (const DeviceSnapshot& device : devices_) device.verify();
}

}  // namespace headrace
