#include "checkpoint/save/content_hashes.h"

#include <algorithm>
#include <exception>
#include <utility>

#include "base/errors.h"
#include "base/parallel.h"
#include "base/process.h"
#include "checkpoint/coordinator/serialization.h"
#include "checkpoint/save/fingerprints.h"
#include "headrace/memory.h"
#include "headrace/op.h"
#include "simd/kernels.h"
#include "trace/timeline.h"
#include "transfer/batched_copy.h"
#include "transfer/box.h"

namespace headrace {
namespace {

// A thread hashes this much at a time, and a writer of the tensor waits meanwhile.
constexpr std::size_t hash_slice_bytes = 1 << 20;
// This many threads use all of a socket's memory bandwidth.
constexpr unsigned most_hash_threads = 8;

// Returns whether the elements fill one range of memory, in any order of the axes. Such a tensor is
// hashed in the order of its memory, and any other in row-major order.
bool is_dense(const Tensor& tensor) {
  if (tensor.is_row_major()) return true;
  std::vector<std::pair<std::int64_t, std::int64_t>> axes;
  for (std::size_t axis = 0; axis < tensor.shape.size(); ++axis) {
    if (tensor.shape[axis] > 1) axes.emplace_back(tensor.strides[axis], tensor.shape[axis]);
  }
  std::ranges::sort(axes);
  auto filled = static_cast<std::int64_t>(size_of(tensor.dtype));
  for (const auto& [stride, extent] : axes) {
    if (stride != filled) return false;
    filled *= extent;
  }
  return true;
}

// A sample lies away from the ends, where the rows of padding and of unused tokens are.
std::pair<std::size_t, std::size_t> hashed_range(std::size_t bytes, HashOf extent) {
  if (extent == HashOf::whole) return {0, bytes};
  const std::size_t begin = bytes / 3 / HR_HASH_BLOCK_BYTES * HR_HASH_BLOCK_BYTES;
  return {begin, std::min<std::size_t>(bytes, begin + HR_HASH_BLOCK_BYTES)};
}

hr_hash hash_range(const WriteItem& item, std::size_t begin, std::size_t end) {
  const Tensor guarded = item.guard != nullptr ? item.read() : Tensor();
  const Tensor& tensor = item.guard != nullptr ? guarded : item.tensor;
  const std::uint64_t first_block = begin / HR_HASH_BLOCK_BYTES;
  if (is_dense(tensor)) {
    return simd::kernels().hash(static_cast<const std::byte*>(tensor.data) + begin, end - begin,
                                first_block);
  }
  std::vector<std::byte> packed(end - begin);
  std::vector<hr_box> boxes;
  Box::row_major(tensor).pack(begin, end, packed.data(), boxes);
  copy_now(boxes, false);
  return simd::kernels().hash(packed.data(), packed.size(), first_block);
}

}  // namespace

std::uint64_t identity_of(std::string_view stem, const WriteItem& item) {
  const Tensor& tensor = item.tensor;
  std::string words;
  wire::put_bytes(words, stem);
  wire::put_bytes(words, item.key);
  wire::put_bytes(words, name_of(tensor.dtype));
  wire::put_number(words, item.parameter);
  wire::put_number(words, tensor.shape.size());
  for (const std::int64_t extent : tensor.shape) wire::put_number(words, extent);
  if (!tensor.is_row_major() && is_dense(tensor)) {
    for (const std::int64_t stride : tensor.strides) wire::put_number(words, stride);
  }
  return simd::kernels().checksum(words.data(), words.size());
}

bool can_hash(const Stream& stream) { return has_kernel(stream, &hr_backend::hash); }

bool can_hash(const Tensor& tensor) { return tensor.device.is_host() || is_dense(tensor); }

hr_hash hash_sample_on_host(const WriteItem& item) {
  const auto [begin, end] = hashed_range(item.tensor.bytes(), HashOf::sample);
  return hash_range(item, begin, end);
}

std::vector<hr_hash> hash_on_host(std::span<const WriteItem* const> items) {
  struct Slice {
    std::size_t item;
    std::size_t begin;
    std::size_t end;
    hr_hash hash{};
    std::exception_ptr failure{};
  };
  std::vector<Slice> slices;
  std::size_t total = 0;
  for (std::size_t i = 0; i < items.size(); ++i) {
    const std::size_t bytes = items[i]->tensor.bytes();
    for (std::size_t at = 0; at < bytes; at += hash_slice_bytes)
      slices.push_back({i, at, std::min(bytes, at + hash_slice_bytes)});
    total += bytes;
  }
  const timeline::Span span("hash", total);
  const auto threads = static_cast<unsigned>(
      std::min<std::size_t>({usable_cores(), most_hash_threads, total / hash_slice_bytes}));
  run_in_parallel(slices.size(), threads, [&](std::size_t index) {
    Slice& slice = slices[index];
    slice.failure =
        attempt([&] { slice.hash = hash_range(*items[slice.item], slice.begin, slice.end); });
  });
  std::vector<hr_hash> hashes(items.size());
  for (const Slice& slice : slices) {
    if (slice.failure) std::rethrow_exception(slice.failure);
    hashes[slice.item].low += slice.hash.low;
    hashes[slice.item].high += slice.hash.high;
  }
  return hashes;
}

DeviceHashes::DeviceHashes(const Stream& stream, std::span<const WriteItem> items,
                           std::vector<Request> requests, Owners owners)
    : requests_(std::move(requests)) {
  const Device device = stream.device();
  hashes_ = empty_pinned(DType::u64, {std::ssize(requests_), 2}, device);
  owners.push_back(hashes_.owner);
  Op op{.holds = std::make_shared<Owners>(std::move(owners)), .name = "hash"};
  std::vector<hr_span> spans;
  for (const auto& [position, extent] : requests_) {
    const Tensor& tensor = items[position].tensor;
    const auto [begin, end] = hashed_range(tensor.bytes(), extent);
    spans.push_back({static_cast<const std::byte*>(tensor.data) + begin, end - begin});
    const auto address = reinterpret_cast<std::uintptr_t>(tensor.data);
    op.reads.push_back({address + begin, address + end});
    op.bytes += end - begin;
  }
  op.enqueue = [device, spans = std::move(spans),
                to = static_cast<hr_hash*>(hashes_.data)](hr_stream queue) {
    device.check(device.backend().hash(device.index(), queue, spans.data(), spans.size(), to));
  };
  task_ = submit(stream, std::move(op));
}

std::span<const hr_hash> DeviceHashes::take() const {
  task_.wait();
  return {static_cast<const hr_hash*>(hashes_.data), requests_.size()};
}

}  // namespace headrace
