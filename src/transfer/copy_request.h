// The common form of `copy`, `concat` and `split`.
#pragma once

#include <cstddef>
#include <memory>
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

  [[nodiscard]] std::size_t bytes() const noexcept;

  // Queues the copy on a stream.
  [[nodiscard]] Task start(const Order& order) const;
  // Starts the copy for a task that is returned to the program. If the task fails and the program
  // never observes that, the process exits with an error.
  // A short copy on the host that has nothing to wait for ends within the call.
  [[nodiscard]] Task start_tracked(const Order& order) const;

  // These are the steps of `start_tracked`, for a caller that keeps the memory alive only if the
  // copy is queued. `on` is the result of `device`.
  [[nodiscard]] bool should_run_now(Device on, const Order& order) const;
  void run_now() const;
  [[nodiscard]] Task queue_tracked(Device on, const Order& order,
                                   std::shared_ptr<const void> holds) const;

  const char* name;
  std::vector<Box> boxes;
  std::span<const Tensor> dst;
  std::span<const Tensor> src;
  bool dst_is_new = false;  // Memory that was just allocated needs no check for overlap.
};

}  // namespace headrace
