// Copies between tensors. Every call checks all its arguments before it writes anything, and keeps
// both ends alive. It returns without waiting, except that the caller itself makes a short copy on
// the host that has nothing to wait for. Wait for the task before you write to a source.
#pragma once

#include <optional>
#include <span>
#include <vector>

#include "headrace/stream.h"
#include "headrace/task.h"
#include "headrace/tensor.h"

namespace headrace {

// Says where a copy runs and what it waits for. A copy always waits for the library's own
// conflicting tasks as well.
struct Order {
  // The copy runs on this stream. The default is one of the library's side streams: there is one
  // for each device and direction, and another for short copies. A copy of a few microseconds on or
  // to a device runs on the borrowed stream that it follows, if it would not hold that stream up.
  std::optional<Stream> stream{};
  // The copy waits for the work that is now queued on these streams.
  std::vector<Stream> follows{};
};

// Copies each source to its destination. The two must have the same shape and dtype, and may have
// any strides. All pairs must be between the same two devices.
Task copy(std::span<const Tensor> dst, std::span<const Tensor> src, const Order& order = {});
Task copy(const Tensor& dst, const Tensor& src, const Order& order = {});

// `concat` joins `pieces` along `axis` into `out`, and `split` does the reverse. A negative axis
// counts from the end.
Task concat(std::span<const Tensor> pieces, int axis, const Tensor& out, const Order& order = {});
Task split(const Tensor& whole, std::span<const Tensor> outs, int axis, const Order& order = {});

// Returns the shape of the result of `concat`. It throws if the pieces do not fit together.
Dims concat_shape(std::span<const Tensor> pieces, int axis);

// Holds a new tensor and the task that fills it.
struct Moved {
  Tensor tensor;
  Task task;
};

// `offload` copies to new pinned host memory, and `reload` to new memory on `device`.
Moved offload(const Tensor& tensor, const Order& order = {});
Moved reload(const Tensor& tensor, Device device, const Order& order = {});

}  // namespace headrace
