#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "headrace/stream.h"
#include "headrace/task.h"
#include "headrace/tensor.h"

namespace headrace {

// Hashes a small window of each of some tensors, which moves on at every call.
class DivergenceSampler {
 public:
  // A tensor on a device is read in the order of its stream among `streams`, and its hash comes one
  // call later, so that the host does not wait.
  std::vector<std::uint64_t> take(std::span<const Tensor> tensors, std::span<const Stream> streams);

 private:
  std::size_t calls_ = 0;
  Tensor windows_;  // of the tensors on a device
  std::vector<Task> arrivals_;
};

}  // namespace headrace
