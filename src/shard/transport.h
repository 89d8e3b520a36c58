// How a plan's copies and calls are made: at once on the host, and in stream order on a device.
#pragma once

#include <chrono>
#include <cstddef>
#include <optional>
#include <span>
#include <vector>

#include "comm/request.h"
#include "headrace/group.h"

namespace headrace::shard {

using Timeout = std::optional<std::chrono::nanoseconds>;

// Memory that is kept from call to call, so that it is neither faulted in nor waited for again.
class Scratch {
 public:
  explicit Scratch(Device device = {}) : device_(device) {}

  Tensor take(DType dtype, const Dims& shape);
  // What has been taken may be given out again.
  void reset() noexcept;

 private:
  Device device_;
  std::vector<Tensor> blocks_;
  std::size_t block_ = 0;
  std::size_t used_ = 0;
};

class Transport {
 public:
  Transport() = default;
  Transport(const Transport&) = delete;
  Transport& operator=(const Transport&) = delete;
  virtual ~Transport() = default;

  virtual void copy(std::span<const Tensor> dst, std::span<const Tensor> src) = 0;
  // An all-reduce need not be in place.
  virtual void call(const Group& group, Request request) = 0;
  // Enough zero bytes for an element of any dtype.
  [[nodiscard]] virtual Tensor zero(Device device) const;
};

// For use within an op that has declared all the tensors.
class HostTransport : public Transport {
 public:
  explicit HostTransport(Timeout timeout) : timeout_(timeout) {}

  void copy(std::span<const Tensor> dst, std::span<const Tensor> src) override;
  void call(const Group& group, Request request) override;

 private:
  Timeout timeout_;
};

// What a rank keeps on its device.
struct DeviceMemory {
  // Blocks.
  explicit DeviceMemory(Device on);

  Device device;
  Tensor zero;
  Scratch sums;
  Scratch staging;
};

// Tensors on the host pass through the device.
class DeviceTransport final : public Transport {
 public:
  DeviceTransport(DeviceMemory& memory, Stream stream, Timeout timeout)
      : memory_(memory), options_{.order = {std::move(stream)}, .timeout = timeout} {}

  void copy(std::span<const Tensor> dst, std::span<const Tensor> src) override;
  void call(const Group& group, Request request) override;
  [[nodiscard]] Tensor zero(Device device) const override;

  std::vector<Task> tasks;

 private:
  DeviceMemory& memory_;
  CallOptions options_;
};

}  // namespace headrace::shard
