#include "checkpoint/save/stager.h"

#include <algorithm>
#include <ranges>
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

// Below this size, waking other threads takes longer than the copy.
constexpr std::size_t parallel_bytes = 16 << 20;

std::byte* address_in_block(const StagedBlock& staged, const WriteItem& item, std::size_t begin) {
  return staged.block->data() + (item.begin + begin - staged.range.begin);
}

}  // namespace

void prepare_to_read(const SavePlan& plan, std::span<const DeviceUse> uses) {
  for (const DeviceUse& use : uses) {
    if (use.offload == nullptr && use.buffer == nullptr) continue;
    if (use.offload != nullptr && use.offload->device() == use.stream.device()) continue;
    fail(Kind::invalid, "the save's use of ", use.stream.device().name(),
         " needs a stream of that device as its `offload`");
  }
  std::vector<Range> all;
  for (const WriteItem& item : plan.items()) {
    const Device device = item.tensor.device;
    if (device.is_host()) {
      all.push_back(item.tensor.range());
    } else if (std::ranges::none_of(
                   uses, [&](const DeviceUse& use) { return use.stream.device() == device; })) {
      fail(Kind::invalid, "'", item.key, "' is on ", device.name(),
           ", but the save was given no stream of that device");
    }
  }
  for (const Task& writer : conflicts(std::move(all), {})) writer.wait();
}

void check_guard(const WriteItem& item) {
  if (item.guard == nullptr || item.guard->is_intact()) return;
  fail(Kind::torn, "'", item.key, "' lost its write guard while it was being saved, as it does ",
       "to torch._lazy_clone; wait for the save before such a call");
}

Stager::Stager(SavePlan plan, std::span<const DeviceUse> uses, const CheckpointerOptions& options,
               SaveResources& resources, std::optional<std::size_t> other_stager_bytes)
    : plan_(std::move(plan)),
      owners_(plan_.take_owners()),
      pool_(resources.staging.pool()),
      shares_owners_(other_stager_bytes > 0 && !owners_.empty()) {
  std::size_t bytes = 0;
  for (const WriteItem& item : plan_.items()) bytes += item.tensor.bytes();
  const bool may_use_buffers =
      resources.staging.is_ready_for(bytes, other_stager_bytes.value_or(0));
  for (DeviceUse use : uses) {
    const Device device = use.stream.device();
    const auto is_there = [&](const WriteItem& item) { return item.tensor.device == device; };
    if (device.is_host() || std::ranges::count(devices_, device, &DeviceStager::device) > 0 ||
        std::ranges::none_of(plan_.items(), is_there)) {
      continue;
    }
    if (use.buffer != nullptr && !may_use_buffers) use.spare_bytes = 0;
    devices_.emplace_back(plan_.items(), use, options.snapshot,
                          use.offload != nullptr ? *use.offload : resources.offload_stream(device));
  }
  plan_.arrange();
  block_bytes_ = devices_.empty() ? resources.staging.host_block_bytes()
                                  : resources.staging.pinned_block_bytes(bytes);
  cut_ranges(options.memory_budget, other_stager_bytes);
  if (resources.parallelism.needs_order && options.memory_budget)
    order_for_upload(*options.memory_budget, other_stager_bytes);
  if (!devices_.empty() && !is_in_file_order_) order_ranges();
}

// An upload keeps a block until the bytes before it, and the rest of its part, have been staged. So
// unless the budget has room for all ranges at once, they are staged in the order of the files, and
// the pool gets room for an unfinished part of each of the save's stagers.
void Stager::order_for_upload(std::size_t budget, std::optional<std::size_t> other_stager_bytes) {
  const auto room_for_part = [this](std::size_t file_bytes) {
    // A header can take a file over the size at which its parts become larger.
    return round_up(upload_part_bytes(file_bytes + (file_bytes / 64)), block_bytes_);
  };
  const std::size_t for_other = other_stager_bytes ? room_for_part(0) : 0;
  const std::size_t all = staging_bytes_ + other_stager_bytes.value_or(0);
  if (all + (other_stager_bytes ? for_other + block_bytes_ : 0) <= budget) return;

  std::size_t largest = 0;
  for (const FileLayout& file : plan_.files()) largest = std::max(largest, file.bytes);
  // The first stager may hold all the budget but a usual part, and larger parts come on top of
  // that.
  const std::size_t least = other_stager_bytes ? std::max(budget, 2 * for_other + block_bytes_) +
                                                     room_for_part(largest) - for_other
                                               : room_for_part(largest) + block_bytes_;
  pool_->set_budget(std::max(pool_->budget(), least));

  is_in_file_order_ = true;
  std::vector<FileRange> ranges = plan_.ranges(block_bytes_, block_bytes_);
  auto first_later = ranges.end();
  if (std::ranges::none_of(devices_, &DeviceStager::uses_buffer)) {
    first_later = std::ranges::find_if(std::views::reverse(ranges), &FileRange::at_call).base();
  }
  at_call_.ranges.assign(ranges.begin(), first_later);
  later_.ranges.assign(first_later, ranges.end());
}

void Stager::cut_ranges(std::optional<std::size_t> budget,
                        std::optional<std::size_t> other_stager_bytes) {
  chunk_bytes_ = std::min(block_bytes_, usual_chunk_bytes);

  for (const FileRange& range : plan_.ranges(chunk_bytes_, block_bytes_)) {
    (range.at_call ? at_call_ : later_).ranges.push_back(range);
    staging_bytes_ += Pool::charge(block_bytes_for(range));
  }
  std::size_t needed = staging_bytes_ + other_stager_bytes.value_or(0);
  // The budget never falls here. The ranges vary with the spare device memory, and a lower budget
  // would unpin blocks or drop those that the save's second stager will need.
  if (!devices_.empty() || other_stager_bytes) needed = std::max(needed, pool_->budget());
  pool_->set_budget(std::min(needed, budget.value_or(needed)));
  for (const FileLayout& file : plan_.files()) {
    checksums_.emplace_back((file.bytes + chunk_bytes_ - 1) / chunk_bytes_);
  }
}

// The fence waits for the ranges that read the caller's own tensors, so those are staged before the
// ranges that read our copies.
void Stager::order_ranges() {
  const auto has_on_device = [this](const FileRange& range, CopyDeadline deadline) {
    bool found = false;
    plan_.for_each_in(range.file, range.begin, range.end, [&](const WriteItem& item, auto, auto) {
      found = found || (!item.tensor.device.is_host() && item.deadline == deadline);
    });
    return found;
  };
  std::vector<FileRange> copied;
  Queue& first =
      std::ranges::any_of(devices_, &DeviceStager::uses_buffer) ? queued_at_call_ : later_;
  for (const FileRange& range : std::exchange(later_.ranges, {})) {
    if (has_on_device(range, CopyDeadline::by_fence)) {
      first.ranges.push_back(range);
    } else {
      (has_on_device(range, CopyDeadline::any_time) ? copied : later_.ranges).push_back(range);
    }
  }
  first.ranges.insert(first.ranges.end(), copied.begin(), copied.end());
}

std::size_t Stager::block_bytes_for(const FileRange& range) const {
  // Pinned blocks are all of one size: evicting one to make room would wait for the device.
  return devices_.empty() ? round_up(range.end - range.begin, io_alignment) : block_bytes_;
}

void Stager::start(SaveResources& resources, const Sink& sink,
                   const std::shared_ptr<const void>& holds) {
  const auto start_copiers = [&](Queue& queue, std::size_t count) {
    for (std::size_t i = 0; i < count; ++i) {
      copying_.push_back(
          submit(resources.copiers[i],
                 {.run = [this, &queue, sink] { stage_all(queue, sink); }, .holds = holds}));
    }
  };

  std::size_t urgent_bytes = 0;
  for (const FileRange& range : at_call_.ranges) urgent_bytes += range.end - range.begin;
  start_copiers(at_call_, std::min(resources.copiers.size(), urgent_bytes / parallel_bytes));
  failure_ = attempt([&] { stage_all(at_call_, sink); });
  for (const Task& task : copying_) task.settle();
  for (DeviceStager& device : devices_)
    device.order_after_reads(device.callers_stream(), save_stall);

  // More threads help only if there are blocks left to pin.
  const bool lacks_blocks = pool_->idle_bytes() < queued_at_call_.ranges.size() * block_bytes_;
  start_copiers(queued_at_call_, lacks_blocks ? resources.copiers.size() : 0);
  if (!failure_) failure_ = attempt([&] { stage_all(queued_at_call_, sink); });
  for (const Task& task : copying_) task.settle();
  for (DeviceStager& device : devices_) device.return_buffer();

  start_copiers(later_, std::min<std::size_t>(resources.background_copiers, later_.ranges.size()));
  const Stream& first = resources.copiers.front();
  queued_ = submit(first, {.run =
                               [this, &staging = resources.staging] {
                                 for (const Task& task : copying_) task.settle();
                                 // This save may have used a block twice, but the next needs all
                                 // its blocks at once.
                                 if (devices_.empty()) return;
                                 attempt([&] { staging.fill(devices_.front().device()); });
                               },
                           .holds = holds});
  taken_ = submit(first, {.run =
                              [this] {
                                for (DeviceStager& device : devices_) device.settle();
                                const Owners dropped = std::exchange(owners_, {});
                                std::ranges::for_each(plan_.items(), check_guard);
                              },
                          .holds = holds});

  const auto fenced_on_host = [](const WriteItem& item) {
    return item.deadline == CopyDeadline::by_fence && item.tensor.device.is_host();
  };
  if (std::ranges::any_of(plan_.items(), fenced_on_host) || (shares_owners_ && devices_.empty())) {
    fence_ = taken_;
  } else if (std::ranges::any_of(devices_, &DeviceStager::needs_fence)) {
    fence_ = queued_;
  }
}

void Stager::stage_all(Queue& queue, const Sink& sink) try {
  for (;;) {
    std::unique_lock lock(queue.mutex);
    if (queue.next == queue.ranges.size()) return;
    const FileRange& range = queue.ranges[queue.next++];
    if (!is_in_file_order_) lock.unlock();
    Block block = acquire_block(range);
    lock = {};
    sink(stage(range, std::move(block)));
  }
} catch (...) {
  on_failure();
  throw;
}

Block Stager::acquire_block(const FileRange& range) {
  const timeline::Span span("get staging memory");
  // A range of host tensors also gets a pinned block, because the next save may reuse the block for
  // a device.
  return pool_->acquire(block_bytes_for(range),
                        devices_.empty() ? Device() : devices_.front().device());
}

StagedBlock Stager::stage(const FileRange& range, Block block) {
  StagedBlock staged{range, std::move(block)};
  std::byte* data = staged.block->data();
  std::fill(data + (range.end - range.begin),
            data + round_up(range.end - range.begin, io_alignment), std::byte{});

  bool on_host = true;
  plan_.for_each_in(range.file, range.begin, range.end, [&](const WriteItem& item, auto, auto) {
    on_host = on_host && item.tensor.device.is_host();
  });
  on_host ? gather_on_host(staged) : gather_from_devices(staged);
  return staged;
}

void Stager::gather_on_host(const StagedBlock& staged) {
  const FileRange& range = staged.range;
  const timeline::Span span("snapshot", range.end - range.begin);
  std::vector<simd::Run> runs;
  std::vector<const WriteItem*> origins;  // The tensor of each run.
  std::vector<hr_box> strided;
  std::vector<Tensor> sources;  // These block writers until the chunk is copied.
  for (std::size_t from = range.begin; from < range.end; from += chunk_bytes_) {
    runs.clear();
    origins.clear();
    strided.clear();
    sources.clear();
    const auto add_run = [&](const WriteItem& item, std::size_t begin, std::size_t end) {
      const Tensor& tensor = sources.emplace_back(item.read());
      if (tensor.is_row_major()) {
        runs.push_back({static_cast<const std::byte*>(tensor.data) + begin, end - begin});
      } else {
        runs.push_back({address_in_block(staged, item, begin), end - begin});
        Box::row_major(tensor).pack(begin, end, address_in_block(staged, item, begin), strided);
      }
      if (item.parameter) runs.back().scan_as = tensor.dtype;
      origins.push_back(&item);
    };
    plan_.for_each_in(range.file, from, std::min(from + chunk_bytes_, range.end), add_run);
    copy_now(strided, false);
    checksums_[range.file][from / chunk_bytes_] = simd::kernels().gather(
        staged.block->data() + (from - range.begin), runs.data(), runs.size());
    for (std::size_t i = 0; i < runs.size(); ++i) {
      if (runs[i].has_nan) note_nan(*origins[i]);
    }
  }
}

void Stager::note_nan(const WriteItem& item) noexcept {
  std::size_t first = first_with_nan_;
  while (item.index < first && !first_with_nan_.compare_exchange_weak(first, item.index)) {
  }
}

void Stager::gather_from_devices(StagedBlock& staged) {
  const FileRange& range = staged.range;
  const timeline::Span span("queue snapshot");
  std::vector<Tensor> sources;  // These block writers until the host's part is copied.
  bool reads_live = false;
  const auto boxes_from = [&](Device device) {
    std::vector<hr_box> boxes;
    reads_live = false;
    const auto add = [&](const WriteItem& item, std::size_t begin, std::size_t end) {
      if (item.tensor.device != device) return;
      reads_live = reads_live || item.deadline != CopyDeadline::any_time;
      const Tensor& tensor = sources.emplace_back(item.read());
      Box::row_major(tensor).pack(begin, end, address_in_block(staged, item, begin), boxes);
    };
    plan_.for_each_in(range.file, range.begin, range.end, add);
    return boxes;
  };
  copy_now(boxes_from(Device()), false);
  sources.clear();
  for (DeviceStager& device : devices_) {
    if (auto boxes = boxes_from(device.device()); !boxes.empty()) {
      staged.device_copies.push_back(
          device.offload(std::move(boxes), staged.block, range.end - range.begin, reads_live));
    }
  }
}

void Stager::checksum_device_bytes(const StagedBlock& staged) {
  if (staged.device_copies.empty()) return;
  const FileRange& range = staged.range;
  const timeline::Span span("checksum", range.end - range.begin);
  for (std::size_t from = range.begin; from < range.end; from += chunk_bytes_) {
    const std::size_t to = std::min(from + chunk_bytes_, range.end);
    checksums_[range.file][from / chunk_bytes_] =
        simd::kernels().checksum(staged.block->data() + (from - range.begin), to - from);
    plan_.for_each_in(range.file, from, to, [&](const WriteItem& item, auto begin, auto end) {
      const std::byte* data = address_in_block(staged, item, begin);
      for (DeviceStager& device : devices_) device.add_to_fingerprint(item, begin, end, data);
      if (item.parameter && simd::kernels().has_nan(data, end - begin, item.tensor.dtype)) {
        note_nan(item);
      }
    });
  }
}

bool Stager::fence_ready(std::chrono::nanoseconds timeout) const {
  return fence_.settle_for(timeout);
}

void Stager::fence(std::span<const Stream> streams) {
  stall_host(fence_, fence_stall);
  for (DeviceStager& device : devices_) {
    if (!device.needs_fence()) continue;
    bool ordered = false;
    for (const Stream& stream : streams) {
      if (stream.device() != device.device()) continue;
      device.order_after_reads(stream, fence_stall);
      ordered = true;
    }
    if (!ordered) device.order_after_reads(device.callers_stream(), fence_stall);
  }
}

void Stager::settle() {
  taken_.settle();
  for (DeviceStager& device : devices_) device.release_memory();
}

void Stager::verify() const {
  if (failure_) std::rethrow_exception(failure_);
  for (const Task& task : copying_) task.wait();
  taken_.wait();
  for (const DeviceStager& device : devices_) device.verify();
}

}  // namespace headrace
