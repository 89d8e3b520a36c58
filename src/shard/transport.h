// Issues the copies and collectives of a reshard: at once on the host, and in stream order on a
// device.
#pragma once

#include <chrono>
#include <cstddef>
#include <optional>
#include <span>
#include <vector>

#include "comm/common/request.h"
#include "headrace/group.h"

namespace headrace::shard {

using Timeout = std::optional<std::chrono::nanoseconds>;

// A bump allocator for temporary tensors. It keeps its memory between calls, which saves page
// faults and waits for the device.
class Scratch {
 public:
  explicit Scratch(Device device = {}) : device_(device) {}

  Tensor take(DType dtype, const Dims& shape);
  // Makes all of the memory available again.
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
  // Runs a collective on `group`. An all-reduce need not be in place.
  virtual void call(const Group& group, Request request) = 0;
  // Returns enough zero bytes for one element of any dtype.
  [[nodiscard]] virtual Tensor zero(Device device) const;
};

// Makes blocking copies and collectives. Use it inside an op that has declared all of the tensors.
class HostTransport : public Transport {
 public:
  explicit HostTransport(Timeout timeout) : timeout_(timeout) {}

  void copy(std::span<const Tensor> dst, std::span<const Tensor> src) override;
  void call(const Group& group, Request request) override;

 private:
  Timeout timeout_;
};

// The device memory that a rank keeps between reshards.
struct DeviceMemory {
  // Blocks until `zero` is on the device.
  explicit DeviceMemory(Device on);

  Device device;
  Tensor zero;
  Scratch sums;
  Scratch staging;
};

// Enqueues copies and collectives on a stream. The host tensors of a collective are staged through
// the device.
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
