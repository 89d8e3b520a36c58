#include "checkpoint/save/fingerprints.h"

#include <algorithm>
#include <optional>
#include <utility>

#include "headrace/memory.h"
#include "memory/pages.h"
#include "simd/kernels.h"
#include "trace/timeline.h"
#include "transfer/batched_copy.h"
#include "transfer/box.h"
#include "transfer/copy_queues.h"

namespace headrace {
namespace {

constexpr std::size_t word_bytes = sizeof(std::uint64_t);
constexpr std::size_t window_bytes = 1 << 20;

// Bytes that cannot be read in place are copied through a small buffer. An incomplete last word is
// padded with zeros.
std::uint64_t fingerprint_on_host(const Tensor& tensor) {
  const simd::Kernels& kernels = simd::kernels();
  const Device device = tensor.device;
  const std::size_t bytes = tensor.bytes();
  std::size_t done =
      device.is_host() && tensor.is_row_major() ? bytes / word_bytes * word_bytes : 0;
  std::uint64_t sum = kernels.fingerprint(tensor.data, done, 0);
  if (done == bytes) return sum;

  const Dims shape{
      static_cast<std::int64_t>(std::min(window_bytes, round_up(bytes - done, word_bytes)))};
  const Tensor window =
      device.is_host() ? empty(DType::u8, shape) : empty_pinned(DType::u8, shape, device);
  auto* room = static_cast<std::byte*>(window.data);
  const Box box = Box::row_major(tensor);
  for (; done < bytes; done += window_bytes) {
    const std::size_t taken = std::min(window_bytes, bytes - done);
    std::vector<hr_box> boxes;
    box.pack(done, done + taken, room, boxes);
    if (device.is_host()) {
      copy_now(boxes, false);
    } else {
      submit(side_stream(device, CopyQueue::of(HR_TO_HOST, taken)),
             batch_op(device, HR_TO_HOST, std::move(boxes)))
          .wait();
    }
    std::fill(room + taken, room + round_up(taken, word_bytes), std::byte{});
    sum += kernels.fingerprint(room, round_up(taken, word_bytes), done / word_bytes);
  }
  return sum;
}

}  // namespace

bool can_fingerprint(const Stream& stream) { return has_kernel(stream, &hr_backend::fingerprint); }

bool can_fingerprint(const Tensor& tensor) {
  return tensor.is_row_major() && tensor.bytes() % tensor_alignment == 0 &&
         reinterpret_cast<std::uintptr_t>(tensor.data) % tensor_alignment == 0;
}

Op fingerprint_op(Device device, std::span<const Tensor* const> tensors, Tensor& sums) {
  if (tensors.empty()) return {};
  std::vector<hr_span> spans;
  for (const Tensor* tensor : tensors) spans.push_back({tensor->data, tensor->bytes()});
  sums = empty_pinned(DType::u64, {std::ssize(spans)}, device);
  return {.enqueue =
              [device, spans = std::move(spans),
               to = static_cast<std::uint64_t*>(sums.data)](hr_stream stream) {
                device.check(device.backend().fingerprint(device.index(), stream, spans.data(),
                                                          spans.size(), to));
              },
          .holds = sums.owner,
          .name = "fingerprint"};
}

Fingerprints::Fingerprints(std::vector<const WriteItem*> tensors, std::span<const Stream> streams)
    : tensors_(std::move(tensors)) {
  for (const Stream& stream : streams) {
    const auto is_there = [&](const WriteItem* each) {
      return each->tensor.device == stream.device();
    };
    if (std::ranges::none_of(tensors_, is_there)) continue;
    const bool is_on_device = can_fingerprint(stream);
    Queued& queued = queued_.emplace_back();
    std::vector<const Tensor*> taken;
    std::vector<Range> reads;
    for (std::size_t i = 0; i < tensors_.size(); ++i) {
      if (!is_there(tensors_[i])) continue;
      const Tensor& tensor = tensors_[i]->tensor;
      reads.push_back(tensor.range());
      if (!is_on_device || !can_fingerprint(tensor)) continue;
      queued.indices.push_back(i);
      taken.push_back(&tensor);
    }
    Op op = fingerprint_op(stream.device(), taken, queued.sums);
    op.reads = std::move(reads);
    queued.task = submit(stream, std::move(op));
  }
}

std::vector<std::uint64_t> Fingerprints::take() const {
  const timeline::Span span("fingerprint");
  std::vector<std::optional<std::uint64_t>> known(tensors_.size());
  for (const auto& [indices, sums, task] : queued_) {
    task.wait();
    for (std::size_t i = 0; i < indices.size(); ++i)
      known[indices[i]] = static_cast<const std::uint64_t*>(sums.data)[i];
  }
  std::vector<std::uint64_t> all;
  all.reserve(tensors_.size());
  for (const WriteItem* item : tensors_) {
    const auto& found = known[all.size()];
    all.push_back(found ? *found : fingerprint_on_host(item->read()));
  }
  return all;
}

}  // namespace headrace
