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

// A call to a group, in tensors. It owns nothing, so a call that runs inline allocates nothing.
// Each side is the elements of its tensors in row-major order; all are of one dtype and device.
struct Request {
  Operation operation = Operation::barrier;
  std::span<const Tensor> in{};
  std::span<const Tensor> out{};
  Reduction reduction = Reduction::sum;
  int peer = 0;
  int tag = 0;  // in a collective, 1 for the first gradient bucket, so that none passes for another
  std::span<const std::size_t> in_shares{};
  std::span<const std::size_t> out_shares{};
  // The caller knows that no two of `out` overlap, which is slow to see among interleaved boxes.
  bool is_disjoint = false;
  // The call is made inline by an op that has declared these tensors, and must not wait for itself.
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

  // Throws unless the tensors fit each other and the reduction. Sizes are the caller's to check.
  void validate() const;

  [[nodiscard]] CallSignature signature(int rank) const noexcept;
  // Such as "all_reduce(sum) of F32[2, 3]".
  [[nodiscard]] std::string describe(const Members& members) const;
  // An op that reads and writes what this does.
  [[nodiscard]] Op declaration() const;

 private:
  // The tensors whose shapes all ranks must agree on.
  [[nodiscard]] std::span<const Tensor> shaped() const noexcept {
    return out.empty() || operation == Operation::all_gather ? in : out;
  }
  static const Device& host() noexcept;
};

// A request that keeps its tensors alive.
class OwnedRequest {
 public:
  // With `shapes` it does not after all, and is good only for claims and words.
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

}  // namespace headrace
