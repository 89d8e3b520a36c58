#include "checkpoint/device_snapshot.h"

#include <algorithm>
#include <utility>

#include "checkpoint/fingerprints.h"
#include "checkpoint/stall.h"
#include "core/fail.h"
#include "memory/transient.h"
#include "simd/kernels.h"
#include "transfer/batch.h"
#include "transfer/box.h"

namespace headrace {

DeviceSnapshot::DeviceSnapshot(std::span<Stored> stored, const DeviceUse& use, SnapshotMode mode,
                               Stream offload)
    : callers_stream_(use.stream), offload_(std::move(offload)) {
  std::vector<Stored*> tensors;
  std::vector<Range> reads;
  for (Stored& each : stored) {
    if (each.tensor.device != device() || each.tensor.bytes() == 0) continue;
    tensors.push_back(&each);
    reads.push_back(each.tensor.range());
  }
  Op op = mode == SnapshotMode::fenced ? take_fingerprints(tensors)
                                       : copy_what_fits(tensors, use.spare_bytes);
  op.reads = std::move(reads);
  last_ = started_ = submit(offload_, {.after = {submit(callers_stream_, std::move(op))}});
}

Op DeviceSnapshot::copy_what_fits(std::span<Stored* const> tensors, std::size_t spare_bytes) {
  std::vector<std::pair<Stored*, std::size_t>> chosen;
  std::size_t total = 0;
  for (Stored* stored : tensors) {
    stored->timing = Timing::at_call;
    const std::size_t room = round_up(stored->tensor.bytes(), tensor_alignment);
    if (room > spare_bytes - total) continue;
    chosen.emplace_back(stored, total);
    total += room;
  }
  try {
    copies_ = transient_bytes(total, callers_stream_);
  } catch (const Error& error) {
    if (error.kind() != Kind::memory) throw;
    return {};  // someone else took the memory, so the caller's stream waits for the offload
  }

  std::vector<hr_box> boxes;
  for (const auto& [stored, offset] : chosen) {
    Tensor& tensor = stored->tensor;
    std::byte* copy = static_cast<std::byte*>(copies_.data) + offset;
    Box::row_major(tensor).pack(0, tensor.bytes(), copy, boxes);
    tensor = Tensor::over(copy, tensor.dtype, tensor.shape, device());
    stored->timing = Timing::any_time;
  }
  Op op = batch_op(device(), HR_WITHIN_DEVICE, std::move(boxes));
  op.holds = copies_.owner;
  op.name = "snapshot on device";
  op.bytes = total;
  return op;
}

Op DeviceSnapshot::take_fingerprints(std::span<Stored* const> tensors) {
  const bool has_kernel = can_fingerprint(offload_);
  std::vector<const Tensor*> taken;
  for (Stored* stored : tensors) {
    if (!has_kernel || !can_fingerprint(stored->tensor)) stored->timing = Timing::at_call;
    if (stored->timing == Timing::at_call) continue;
    fingerprinted_[stored].index = taken.size();
    taken.push_back(&stored->tensor);
  }
  return fingerprint_op(device(), taken, expected_);
}

Task DeviceSnapshot::offload(std::vector<hr_box> boxes, const Block& block, std::size_t bytes) {
  block->pin(device());
  std::vector<Range> reads(boxes.size());
  std::ranges::transform(boxes, reads.begin(), src_range);
  Op op = batch_op(device(), HR_TO_HOST, std::move(boxes));
  op.reads = std::move(reads);
  op.after = {started_};  // if the stream could not be ordered, there is nothing to read yet
  op.holds = block;
  op.name = "snapshot";
  op.bytes = bytes;
  const std::scoped_lock lock(mutex_);
  return last_ = chain_.submit(std::move(op));
}

Task DeviceSnapshot::last_offload() {
  const std::scoped_lock lock(mutex_);
  return last_;
}

void DeviceSnapshot::hold_back(const Stream& stream, const char* stall) {
  stall_stream(stream, last_offload(), stall);  // a failed copy fails the save anyway
}

void DeviceSnapshot::settle() { last_offload().settle(); }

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
