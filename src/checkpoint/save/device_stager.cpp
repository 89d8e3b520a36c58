#include "checkpoint/save/device_stager.h"

#include <algorithm>
#include <tuple>
#include <utility>

#include "base/errors.h"
#include "checkpoint/save/fingerprints.h"
#include "checkpoint/save/stall.h"
#include "memory/transient.h"
#include "runtime/scheduler.h"
#include "simd/kernels.h"
#include "transfer/batched_copy.h"
#include "transfer/box.h"

namespace headrace {
namespace {

// Joins the contiguous copies that continue each other at both ends. All must read one allocation.
void join_adjacent(std::vector<hr_box>& boxes) {
  std::size_t kept = 0;
  for (const hr_box& box : boxes) {
    hr_box* last = kept > 0 ? &boxes[kept - 1] : nullptr;
    if (last != nullptr && last->rank == 0 && box.rank == 0 &&
        dst_range(*last).end == dst_range(box).begin &&
        src_range(*last).end == src_range(box).begin) {
      last->run += box.run;
    } else {
      boxes[kept++] = box;
    }
  }
  boxes.resize(kept);
}

}  // namespace

void deduct(const Tensor& tensor, DeviceUse& use) {
  const std::size_t taken = std::min(use.spare_bytes, round_up(tensor.bytes(), tensor_alignment));
  use.spare_bytes -= taken;
  if (use.buffer != nullptr) use.buffer = static_cast<std::byte*>(use.buffer) + taken;
}

DeviceStager::DeviceStager(std::span<WriteItem> item, const DeviceUse& use, SnapshotMode mode,
                           Stream offload)
    : callers_stream_(use.stream), offload_(std::move(offload)) {
  const bool may_fence = mode == SnapshotMode::fenced && can_fingerprint(offload_);
  std::vector<WriteItem*> tensors;
  std::vector<Range> reads;
  for (WriteItem& each : item) {
    if (each.tensor.device != device() || each.tensor.bytes() == 0) continue;
    if (!may_fence || !can_fingerprint(each.tensor)) each.deadline = CopyDeadline::at_call;
    tensors.push_back(&each);
    reads.push_back(each.tensor.range());
  }
  // Spare memory goes first to the tensors that the caller's stream would wait for at once.
  std::ranges::stable_partition(
      tensors, [](const WriteItem* each) { return each->deadline == CopyDeadline::at_call; });

  Op copy = copy_what_fits(tensors, use);
  Op fingerprint = take_fingerprints(tensors);
  copy.reads = reads;
  Task fixed = submit(callers_stream_, std::move(copy));
  if (needs_fence()) {
    fingerprint.reads = std::move(reads);
    fingerprint.after = {fixed};
    fixed = submit(callers_stream_, std::move(fingerprint));
  }
  last_ = started_ = submit(offload_, {.after = {fixed}});
  // The save may still be refused, and the buffer is then freed without a call of `start`.
  return_buffer();
}

Op DeviceStager::copy_what_fits(std::span<WriteItem* const> tensors, const DeviceUse& use) {
  std::vector<WriteItem*> chosen;
  std::size_t total = 0;
  for (WriteItem* item : tensors) {
    const std::size_t room = round_up(item->tensor.bytes(), tensor_alignment);
    if (room > use.spare_bytes - total) continue;
    chosen.push_back(item);
    total += room;
  }
  if (total == 0) return {};
  uses_buffer_ = use.buffer != nullptr;
  try {
    if (!uses_buffer_) copies_ = transient_bytes(total, callers_stream_);
  } catch (const Error& error) {
    if (error.kind() != Kind::memory) throw;
    // Something else has taken the memory, so the tensors are offloaded from where they are.
    return {};
  }

  // The copies lie as they will in their files, so that one copy to the host fills a whole block.
  std::ranges::sort(chosen, {}, [](const WriteItem* item) {
    return std::tuple(packing_order(item->tensor), item->file, item);
  });
  auto* next = static_cast<std::byte*>(uses_buffer_ ? use.buffer : copies_.data);
  std::vector<hr_box> boxes;
  for (WriteItem* item : chosen) {
    Tensor& tensor = item->tensor;
    Box::row_major(tensor).pack(0, tensor.bytes(), next, boxes);
    tensor = Tensor::over(next, tensor.dtype, tensor.shape, device());
    next += tensor.bytes();
    item->deadline = CopyDeadline::any_time;
  }
  Op op = batch_op(device(), HR_WITHIN_DEVICE, std::move(boxes));
  op.holds = copies_.owner;
  op.name = "snapshot on device";
  op.bytes = total;
  return op;
}

Op DeviceStager::take_fingerprints(std::span<WriteItem* const> tensors) {
  std::vector<const Tensor*> taken;
  for (const WriteItem* item : tensors) {
    if (item->deadline != CopyDeadline::by_fence) continue;
    fingerprinted_[item].index = taken.size();
    taken.push_back(&item->tensor);
  }
  return fingerprint_op(device(), taken, expected_);
}

Task DeviceStager::offload(std::vector<hr_box> boxes, const Block& block, std::size_t bytes,
                           bool reads_live) {
  block->pin(device());
  // The driver blocks its caller once a stream has too many commands pending.
  if (!reads_live) join_adjacent(boxes);
  std::vector<Range> reads(boxes.size());
  std::ranges::transform(boxes, reads.begin(), src_range);
  Op op = batch_op(device(), HR_TO_HOST, std::move(boxes));
  op.reads = std::move(reads);
  op.holds = block;
  op.name = "snapshot";
  op.bytes = bytes;
  const std::scoped_lock lock(mutex_);
  // If the stream could not be ordered, there is nothing to read yet.
  if (!chain_.last().state()) op.after = {started_};
  last_ = chain_.submit(std::move(op));
  if (reads_live) last_live_ = last_;
  return last_;
}

Task DeviceStager::locked(const Task& member) {
  const std::scoped_lock lock(mutex_);
  return member;
}

void DeviceStager::order_after_reads(const Stream& stream, const char* stall) {
  const Task last = locked(last_live_);
  // A failed copy fails the save, so it is not reported here.
  if (last.state()) stall_stream(stream, last, stall);
}

void DeviceStager::return_buffer() {
  if (!uses_buffer_) return;
  const Task last = locked(last_);
  // If the stream cannot be ordered, the host waits instead.
  if (scheduler().failed(*submit_now(offload_, {.after = {last}}).state())) last.settle();
}

void DeviceStager::settle() { locked(last_).settle(); }

void DeviceStager::add_to_fingerprint(const WriteItem& item, std::size_t begin, std::size_t end,
                                      const std::byte* staged) {
  if (const auto found = fingerprinted_.find(&item); found != fingerprinted_.end()) {
    found->second.staged +=
        simd::kernels().fingerprint(staged, end - begin, begin / sizeof(std::uint64_t));
  }
}

void DeviceStager::verify() const {
  started_.wait();
  for (const auto& [item, fingerprint] : fingerprinted_) {
    if (fingerprint.staged !=
        static_cast<const std::uint64_t*>(expected_.data)[fingerprint.index]) {
      fail(Kind::torn, "'", item->key, "' was written on ", device().name(),
           " between the save and the fence, so the save was dropped; the automatic snapshot mode "
           "allows such writes");
    }
  }
}

}  // namespace headrace
