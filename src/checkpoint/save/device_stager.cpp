#include "checkpoint/save/device_stager.h"

#include <algorithm>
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

void deduct(const Tensor& tensor, DeviceUse& use) {
  const std::size_t taken = std::min(use.spare_bytes, round_up(tensor.bytes(), tensor_alignment));
  use.spare_bytes -= taken;
  if (use.buffer != nullptr) use.buffer = static_cast<std::byte*>(use.buffer) + taken;
}

DeviceSnapshot::DeviceSnapshot(std::span<Stored> stored, const DeviceUse& use, SnapshotMode mode,
                               Stream offload)
    : callers_stream_(use.stream), offload_(std::move(offload)) {
  const bool may_fence = mode == SnapshotMode::fenced && can_fingerprint(offload_);
  std::vector<Stored*> tensors;
  std::vector<Range> reads;
  for (Stored& each : stored) {
    if (each.tensor.device != device() || each.tensor.bytes() == 0) continue;
    if (!may_fence || !can_fingerprint(each.tensor)) each.timing = Timing::at_call;
    tensors.push_back(&each);
    reads.push_back(each.tensor.range());
  }
  // Spare memory goes first to the tensors that the caller's stream would wait for at once.
  std::ranges::stable_partition(tensors,
                                [](const Stored* each) { return each->timing == Timing::at_call; });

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
  return_buffer();  // for the case that the save is refused before it starts
}

Op DeviceSnapshot::copy_what_fits(std::span<Stored* const> tensors, const DeviceUse& use) {
  std::vector<std::pair<Stored*, std::size_t>> chosen;
  std::size_t total = 0;
  for (Stored* stored : tensors) {
    const std::size_t room = round_up(stored->tensor.bytes(), tensor_alignment);
    if (room > use.spare_bytes - total) continue;
    chosen.emplace_back(stored, total);
    total += room;
  }
  if (total == 0) return {};
  uses_buffer_ = use.buffer != nullptr;
  try {
    if (!uses_buffer_) copies_ = transient_bytes(total, callers_stream_);
  } catch (const Error& error) {
    if (error.kind() != Kind::memory) throw;
    return {};  // someone else took the memory, so the tensors are offloaded from where they are
  }

  auto* const memory = static_cast<std::byte*>(uses_buffer_ ? use.buffer : copies_.data);
  std::vector<hr_box> boxes;
  for (const auto& [stored, offset] : chosen) {
    Tensor& tensor = stored->tensor;
    Box::row_major(tensor).pack(0, tensor.bytes(), memory + offset, boxes);
    tensor = Tensor::over(memory + offset, tensor.dtype, tensor.shape, device());
    stored->timing = Timing::any_time;
  }
  Op op = batch_op(device(), HR_WITHIN_DEVICE, std::move(boxes));
  op.holds = copies_.owner;
  op.name = "snapshot on device";
  op.bytes = total;
  return op;
}

Op DeviceSnapshot::take_fingerprints(std::span<Stored* const> tensors) {
  std::vector<const Tensor*> taken;
  for (const Stored* stored : tensors) {
    if (stored->timing != Timing::by_fence) continue;
    fingerprinted_[stored].index = taken.size();
    taken.push_back(&stored->tensor);
  }
  return fingerprint_op(device(), taken, expected_);
}

Task DeviceSnapshot::offload(std::vector<hr_box> boxes, const Block& block, std::size_t bytes,
                             bool reads_live) {
  block->pin(device());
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

Task DeviceSnapshot::locked(const Task& member) {
  const std::scoped_lock lock(mutex_);
  return member;
}

void DeviceSnapshot::hold_back(const Stream& stream, const char* stall) {
  const Task last = locked(last_live_);
  if (last.state()) stall_stream(stream, last, stall);  // a failed copy fails the save anyway
}

void DeviceSnapshot::return_buffer() {
  if (!uses_buffer_) return;
  const Task last = locked(last_);
  // If the stream cannot be ordered, the host waits instead.
  if (scheduler().failed(*submit_now(offload_, {.after = {last}}).state())) last.settle();
}

void DeviceSnapshot::settle() { locked(last_).settle(); }

void DeviceSnapshot::witness(const Stored& stored, std::size_t begin, std::size_t end,
                             const std::byte* staged) {
  if (const auto found = fingerprinted_.find(&stored); found != fingerprinted_.end()) {
    found->second.staged +=
        simd::kernels().fingerprint(staged, end - begin, begin / sizeof(std::uint64_t));
  }
}

void DeviceSnapshot::verify() const {
  started_.wait();
  for (const auto& [stored, fingerprint] : fingerprinted_) {
    if (fingerprint.staged !=
        static_cast<const std::uint64_t*>(expected_.data)[fingerprint.index]) {
      fail(Kind::torn, "'", stored->key, "' was written on ", device().name(),
           " between the save and the fence, so the save was dropped; the automatic snapshot mode "
           "allows such writes");
    }
  }
}

}  // namespace headrace
