// A fingerprint is a digest of a tensor's elements that is the same on a device and on the host.
// hr_fingerprint_term defines it.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "checkpoint/save/save_plan.h"
#include "headrace/op.h"
#include "headrace/stream.h"
#include "headrace/tensor.h"

namespace headrace {

// Returns whether the stream's device could load the kernel of this entry of its table, which
// launching an empty batch shows.
bool has_kernel(const Stream& stream, auto hr_backend::* entry) {
  const Device device = stream.device();
  const auto launch = device.backend().*entry;
  if (launch == nullptr) return false;
  const hr_status status = launch(device.index(), stream.handle(), nullptr, 0, nullptr);
  if (status != HR_UNAVAILABLE) device.check(status);
  return status == HR_OK;
}

// The first says whether the stream's device has the fingerprint kernel, and the second whether
// that kernel accepts the tensor.
bool can_fingerprint(const Stream& stream);
bool can_fingerprint(const Tensor& tensor);

// Returns an op that writes the fingerprints of tensors on `device` to `sums`, which it allocates
// in pinned memory. The kernel must accept every tensor.
Op fingerprint_op(Device device, std::span<const Tensor* const> tensors, Tensor& sums);

// Computes the fingerprints of tensors of any layout, from their bytes in row-major order.
class Fingerprints {
 public:
  // Queues the kernels on the caller's streams, one for each device. The tensors must outlive this
  // object.
  Fingerprints(std::vector<const WriteItem*> tensors, std::span<const Stream> streams);

  // Waits for the kernels, reads the other tensors on the host, and returns all the fingerprints.
  // Nothing may write an unguarded tensor until it returns.
  [[nodiscard]] std::vector<std::uint64_t> take() const;

 private:
  struct Queued {
    std::vector<std::size_t> indices;
    Tensor sums;
    Task task;
  };

  std::vector<const WriteItem*> tensors_;
  std::vector<Queued> queued_;
};

}  // namespace headrace
