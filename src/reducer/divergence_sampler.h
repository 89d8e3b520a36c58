// This file samples parameters, to detect ranks whose copies of the model have diverged.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "headrace/stream.h"
#include "headrace/task.h"
#include "headrace/tensor.h"

namespace headrace {

// Hashes a small window of each tensor, so that ranks can cheaply compare their parameters. The
// window moves at every call.
class DivergenceSampler {
 public:
  // Returns a hash for each tensor. A tensor on a device is read on that device's stream in
  // `streams`, and its hash is returned by the next call, so that the host does not wait.
  std::vector<std::uint64_t> take(std::span<const Tensor> tensors, std::span<const Stream> streams);

 private:
  std::size_t calls_ = 0;
  Tensor windows_;  // This pinned buffer receives the windows of the tensors on a device.
  std::vector<Task> arrivals_;
};

}  // namespace headrace
