#pragma once

#include <span>
#include <vector>

#include "headrace/task.h"
#include "headrace/tensor.h"
#include "headrace/transfer.h"
#include "transfer/box.h"

namespace headrace {

// What every public copy comes down to: boxes that go from the memory of `src` to that of `dst`. It
// owns neither list, and both are empty or neither.
struct CopyRequest {
  // These check their arguments.
  static CopyRequest copy(std::span<const Tensor> dst, std::span<const Tensor> src);
  static CopyRequest concat(std::span<const Tensor> pieces, int axis, const Tensor& out);
  static CopyRequest split(const Tensor& whole, std::span<const Tensor> outs, int axis);

  // The one that does the work. Throws unless the ends are on devices that can reach each other,
  // and are apart.
  [[nodiscard]] Device device() const;
  [[nodiscard]] hr_direction direction() const noexcept;
  [[nodiscard]] std::vector<hr_box> lowered() const;

  [[nodiscard]] Task start(const Order& order) const;
  // Like `start`, for a task that is returned to the program: an unobserved failure fails the exit.
  [[nodiscard]] Task start_tracked(const Order& order) const;

  const char* name;
  std::vector<Box> boxes;
  std::span<const Tensor> dst;
  std::span<const Tensor> src;
};

}  // namespace headrace
