#include "shard/transport.h"

#include <algorithm>
#include <array>
#include <bit>
#include <map>
#include <utility>

#include "comm/group_state.h"
#include "headrace/memory.h"
#include "memory/pages.h"
#include "simd/kernels.h"
#include "trace/timeline.h"
#include "transfer/batched_copy.h"
#include "transfer/box.h"
#include "transfer/copy_request.h"

namespace headrace::shard {
namespace {

constexpr std::size_t scratch_alignment = 256;
constexpr std::size_t min_block_bytes = 1 << 20;
constexpr std::int64_t widest_element = 16;

Tensor host_zero() {
  alignas(widest_element) static std::array<std::byte, widest_element> zeros{};
  return Tensor::over(zeros.data(), DType::u8, {widest_element});
}

// The destinations and sources of one batch of copies.
struct Pairs {
  std::vector<Tensor> dst;
  std::vector<Tensor> src;

  void add(const Tensor& to, const Tensor& from) {
    dst.push_back(to);
    src.push_back(from);
  }
};

}  // namespace

Tensor Scratch::take(DType dtype, const Dims& shape) {
  Tensor tensor = Tensor::over(nullptr, dtype, shape, device_);
  const std::size_t bytes = round_up(tensor.bytes(), scratch_alignment);
  for (; block_ < blocks_.size() && blocks_[block_].bytes() < used_ + bytes; ++block_) used_ = 0;
  if (block_ == blocks_.size()) {
    // Each block is larger than all earlier blocks together, so there are few of them.
    const std::size_t least = blocks_.empty() ? min_block_bytes : 2 * blocks_.back().bytes();
    const auto size = static_cast<std::int64_t>(std::bit_ceil(std::max(bytes, least)));
    blocks_.push_back(empty(DType::u8, {size}, device_));
  }
  tensor.data = static_cast<std::byte*>(blocks_[block_].data) + used_;
  tensor.owner = blocks_[block_].owner;
  used_ += bytes;
  return tensor;
}

void Scratch::reset() noexcept { block_ = used_ = 0; }

Tensor Transport::zero(Device /*device*/) const { return host_zero(); }

void HostTransport::copy(std::span<const Tensor> dst, std::span<const Tensor> src) {
  if (dst.empty()) return;
  const std::size_t bytes = bytes_of(dst);
  const timeline::Span span("copy", bytes);
  std::vector<hr_box> lowered;
  for (std::size_t i = 0; i < dst.size(); ++i) {
    Box::between(dst[i], src[i]).lower(0, dst[i].bytes(), lowered);
  }
  copy_now(lowered, bytes >= simd::bypass_cache_bytes);
}

void HostTransport::call(const Group& group, Request request) {
  request.is_declared = true;
  if (request.operation == Operation::all_reduce && !group.state().host->traits.takes_pieces) {
    copy(request.out, request.in);
    request.in = request.out;
  }
  group.state().start(request, {.blocking = true, .timeout = timeout_});
}

DeviceMemory::DeviceMemory(Device on) : device(on), sums(on), staging(on) {
  const Moved moved = reload(host_zero(), device);
  moved.task.wait();
  zero = moved.tensor;
}

Tensor DeviceTransport::zero(Device device) const {
  return device.is_host() ? host_zero() : memory_.zero;
}

void DeviceTransport::copy(std::span<const Tensor> dst, std::span<const Tensor> src) {
  std::map<std::pair<bool, bool>, Pairs> by_direction;
  for (std::size_t i = 0; i < dst.size(); ++i) {
    by_direction[{dst[i].device.is_host(), src[i].device.is_host()}].add(dst[i], src[i]);
  }
  for (const auto& [on_host, pairs] : by_direction) {
    const bool needs_device = !on_host.first || !on_host.second;
    tasks.push_back(
        CopyRequest::copy(pairs.dst, pairs.src).start(needs_device ? options_.order : Order()));
  }
}

void DeviceTransport::call(const Group& group, Request request) {
  memory_.staging.reset();
  std::vector<Tensor> in(request.in.begin(), request.in.end());
  std::vector<Tensor> out(request.out.begin(), request.out.end());
  const auto stage = [&](Tensor& tensor) {
    return std::exchange(tensor, memory_.staging.take(tensor.dtype, tensor.shape));
  };
  Pairs before;
  Pairs after;
  for (Tensor& tensor : out) {
    if (!tensor.device.is_host()) continue;
    const Tensor given = stage(tensor);
    after.add(given, tensor);
  }
  const bool in_place = request.operation == Operation::all_reduce;
  if (in_place) before = {out, std::exchange(in, {})};
  for (Tensor& tensor : in) {
    if (!tensor.device.is_host()) continue;
    const Tensor given = stage(tensor);
    before.add(tensor, given);
  }
  // A rank with nothing to move must still make the call on the device, so it passes an empty
  // tensor.
  if (in.empty() && out.empty()) in.push_back(memory_.zero.slice(0, 0, 0));
  request.in = in_place ? out : in;
  request.out = out;

  copy(before.dst, before.src);
  tasks.push_back(group.state().start(request, options_));
  copy(after.dst, after.src);
}

}  // namespace headrace::shard
