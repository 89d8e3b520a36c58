// The common form of `copy`, `concat` and `split`.
#pragma once

#include <span>
#include <vector>

#include "headrace/task.h"
#include "headrace/tensor.h"
#include "headrace/transfer.h"
#include "transfer/box.h"

namespace headrace {

// Holds the boxes that copy from the memory of `src` to that of `dst`. It does not own the two
// lists, and either both are empty or neither is.
struct CopyRequest {
  // These three check their arguments and build a request.
  static CopyRequest copy(std::span<const Tensor> dst, std::span<const Tensor> src);
  static CopyRequest concat(std::span<const Tensor> pieces, int axis, const Tensor& out);
  static CopyRequest split(const Tensor& whole, std::span<const Tensor> outs, int axis);

  // Returns the device that performs the copy. It throws if the source and destination are on two
  // different accelerators, or overlap.
  [[nodiscard]] Device device() const;
  [[nodiscard]] hr_direction direction() const noexcept;
  [[nodiscard]] std::vector<hr_box> lowered() const;

  [[nodiscard]] Task start(const Order& order) const;
  // Starts the copy for a task that is returned to the program. If the task fails and the program
  // never observes that, the process exits with an error.
  [[nodiscard]] Task start_tracked(const Order& order) const;

  const char* name;
  std::vector<Box> boxes;
  std::span<const Tensor> dst;
  std::span<const Tensor> src;
};

}  // namespace headrace
