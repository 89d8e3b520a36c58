#include "reducer/divergence_sampler.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <utility>

#include "headrace/memory.h"
#include "memory/pages.h"
#include "simd/kernels.h"
#include "trace/timeline.h"
#include "transfer/batched_copy.h"
#include "transfer/box.h"

namespace headrace {
namespace {

constexpr std::size_t window_bytes = 1024;

// Appends the copies that pack this call's window of the tensor into `to`, and returns the window's
// size.
std::size_t pack_window(const Tensor& tensor, std::size_t call, std::byte* to,
                        std::vector<hr_box>& boxes) {
  const std::size_t bytes = tensor.bytes();
  if (bytes == 0) return 0;
  const std::size_t begin = call * window_bytes % round_up(bytes, window_bytes);
  const std::size_t end = std::min(bytes, begin + window_bytes);
  Box::row_major(tensor).pack(begin, end, to, boxes);
  return end - begin;
}

}  // namespace

std::vector<std::uint64_t> DivergenceSampler::take(std::span<const Tensor> tensors,
                                                   std::span<const Stream> streams) {
  const timeline::Span span("sample parameters");
  const std::size_t call = calls_++;
  const auto window_of = [this](std::size_t index) {
    return static_cast<std::byte*>(windows_.data) + (index * window_bytes);
  };
  for (const Task& arrival : std::exchange(arrivals_, {})) arrival.wait();

  std::vector<std::uint64_t> hashes(tensors.size());
  std::array<std::byte, window_bytes> window{};
  std::vector<hr_box> boxes;
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    if (tensors[i].device.is_host()) {
      boxes.clear();
      const std::size_t bytes = pack_window(tensors[i], call, window.data(), boxes);
      copy_now(boxes, false);
      hashes[i] = simd::kernels().checksum(window.data(), bytes);
    } else if (windows_.data != nullptr) {
      hashes[i] = simd::kernels().checksum(window_of(i), window_bytes);
    }
  }

  for (const Stream& stream : streams) {
    if (stream.device().is_host()) continue;
    if (windows_.data == nullptr && !tensors.empty()) {
      windows_ = empty_pinned(DType::u8, {std::ssize(tensors), window_bytes}, stream.device());
      std::memset(windows_.data, 0, windows_.bytes());
    }
    boxes.clear();
    const auto holds =
        std::make_shared<std::vector<std::shared_ptr<const void>>>(1, windows_.owner);
    for (std::size_t i = 0; i < tensors.size(); ++i) {
      if (tensors[i].device != stream.device()) continue;
      pack_window(tensors[i], call, window_of(i), boxes);
      holds->push_back(tensors[i].owner);
    }
    Op op = batch_op(stream.device(), HR_TO_HOST, boxes);
    op.holds = holds;
    op.name = "sample parameters";
    arrivals_.push_back(submit(stream, std::move(op)));
  }
  return hashes;
}

}  // namespace headrace
