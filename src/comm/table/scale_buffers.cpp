#include "comm/table/scale_buffers.h"

#include <algorithm>
#include <bit>
#include <cstdint>

#include "headrace/memory.h"

namespace headrace {
namespace {

constexpr std::size_t seed_bytes = 4096;

template <typename T>
void repeat_in(const Tensor& seed, T value) {
  std::fill_n(static_cast<T*>(seed.data), seed_bytes / sizeof value, value);
}

Tensor seed_of(hr_element element, double value, Device device) {
  Tensor seed = empty_pinned(DType::u8, {seed_bytes}, device);
  const auto single = static_cast<float>(value);
  if (element == HR_F64) repeat_in(seed, value);
  if (element == HR_F32) repeat_in(seed, single);
  if (element == HR_BF16) {
    repeat_in(seed, static_cast<std::uint16_t>(std::bit_cast<std::uint32_t>(single) >> 16));
  }
  return seed;
}

}  // namespace

const void* ScaleBuffers::reciprocal(const TableCommunicator& communicator, hr_stream stream,
                                     hr_element element, int divisor, std::size_t bytes) {
  Filled& filled = filled_[{element, divisor}];
  if (filled.bytes >= bytes) return filled.data;

  const Device device = communicator.device;
  const std::size_t capacity = std::bit_ceil(std::max(bytes, seed_bytes));
  const Tensor seed = seed_of(element, 1.0 / divisor, device);
  const Tensor buffer = empty(DType::u8, {static_cast<std::int64_t>(capacity)}, device);
  communicator.keep(seed);
  communicator.keep(buffer);
  auto* data = static_cast<std::byte*>(buffer.data);
  const auto copy = device.backend().copy;
  device.check(copy(device.index(), stream, HR_FROM_HOST, data, seed.data, seed_bytes));
  for (std::size_t done = seed_bytes; done < capacity; done *= 2) {
    device.check(copy(device.index(), stream, HR_WITHIN_DEVICE, data + done, data, done));
  }
  filled = {data, capacity};
  return data;
}

}  // namespace headrace
