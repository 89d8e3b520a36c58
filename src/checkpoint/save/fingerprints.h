// Digests of a tensor's elements that a device and the host take alike: see hr_fingerprint_term.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "checkpoint/save/save_plan.h"
#include "headrace/op.h"
#include "headrace/stream.h"
#include "headrace/tensor.h"

namespace headrace {

// Whether the stream's device has the kernel, and whether that takes this tensor.
bool can_fingerprint(const Stream& stream);
bool can_fingerprint(const Tensor& tensor);

// An op that leaves the fingerprints of such tensors, all on `device`, in new pinned `sums`.
Op fingerprint_op(Device device, std::span<const Tensor* const> tensors, Tensor& sums);

// The fingerprints of any tensors, each as it would lie in a file.
class Fingerprints {
 public:
  // Queues what it can on the caller's streams, one for each device. The tensors must outlive this.
  Fingerprints(std::vector<const Stored*> tensors, std::span<const Stream> streams);

  // Blocks, and reads the rest. Nothing may write an unguarded tensor until it returns.
  [[nodiscard]] std::vector<std::uint64_t> take() const;

 private:
  struct Queued {
    std::vector<std::size_t> indices;
    Tensor sums;
    Task task;
  };

  std::vector<const Stored*> tensors_;
  std::vector<Queued> queued_;
};

}  // namespace headrace
