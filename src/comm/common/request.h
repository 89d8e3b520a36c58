// This file declares the form that every call to a group takes before it reaches a channel.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "comm/common/members.h"
#include "headrace/engine.h"
#include "headrace/op.h"
#include "headrace/tensor.h"

namespace headrace {

// Describes one call to a group in terms of tensors. It owns nothing, so that a call that runs
// inline allocates nothing. Each side consists of the elements of its tensors in row-major order.
// All tensors have the same dtype and device.
struct Request {
  Operation operation = Operation::barrier;
  std::span<const Tensor> in{};
  std::span<const Tensor> out{};
  Reduction reduction = Reduction::sum;
  int peer = 0;
  // In a collective, the tag numbers gradient buckets from 1, so that no bucket matches another
  // call.
  int tag = 0;
  std::span<const std::size_t> in_shares{};
  std::span<const std::size_t> out_shares{};
  // The caller guarantees that no two tensors of `out` overlap. Checking that is slow for
  // interleaved boxes.
  bool is_disjoint = false;
  // The call is made inline by an op that has already declared these tensors, so it must not wait
  // for that op.
  bool is_declared = false;

  [[nodiscard]] bool is_message() const noexcept {
    return operation == Operation::send || operation == Operation::receive;
  }
  [[nodiscard]] bool is_reduction() const noexcept {
    return operation <= Operation::reduce_scatter;
  }
  [[nodiscard]] DType dtype() const noexcept {
    return shaped().empty() ? DType::u8 : shaped().front().dtype;
  }
  [[nodiscard]] const Device& device() const noexcept {
    return shaped().empty() ? host() : shaped().front().device;
  }

  // Throws unless the tensors share a dtype and device, and the reduction is defined for them. The
  // caller checks the sizes.
  void validate() const;

  [[nodiscard]] CallSignature signature(int rank) const noexcept;
  // Returns text such as "all_reduce(sum) of F32[2, 3]".
  [[nodiscard]] std::string describe(const Members& members) const;
  // Returns an op that declares the memory that this call reads and writes.
  [[nodiscard]] Op declaration() const;

 private:
  // Returns the tensors whose shapes all ranks must agree on.
  [[nodiscard]] std::span<const Tensor> shaped() const noexcept {
    return out.empty() || operation == Operation::all_gather ? in : out;
  }
  static const Device& host() noexcept;
};

// Holds a copy of a request, and keeps its tensors alive.
class OwnedRequest {
 public:
  // With `shapes`, the tensors' memory is not kept, so the copy serves only for signatures and
  // descriptions.
  enum class Keep : std::uint8_t { memory, shapes };

  explicit OwnedRequest(const Request& request, Keep keep = Keep::memory);
  OwnedRequest(const OwnedRequest&) = delete;
  OwnedRequest& operator=(const OwnedRequest&) = delete;

  const Request& operator*() const noexcept { return request_; }
  const Request* operator->() const noexcept { return &request_; }

 private:
  std::vector<Tensor> in_;
  std::vector<Tensor> out_;
  std::vector<std::size_t> in_shares_;
  std::vector<std::size_t> out_shares_;
  Request request_;
};

std::string_view name_of(Operation operation) noexcept;
std::string_view name_of(Reduction reduction) noexcept;

std::size_t bytes_of(std::span<const Tensor> tensors) noexcept;
// Throws if two tensors of one call, which the error calls `call`, are on different devices.
void check_same_device(std::string_view call, const Device& first, const Device& other);

}  // namespace headrace
