#pragma once

#include <optional>

#include "headrace/group.h"
#include "headrace/op.h"

namespace headrace {

// Throws if the order names a stream of another device.
void refuse_foreign_stream(const Order& order, Device device);

// Calls that run one after another, whichever streams they are put on. Not thread-safe.
class CallQueue {
 public:
  explicit CallQueue(Device device = {}, int priority = 0) : device_(device), priority_(priority) {}

  // The stream that a call with this order runs on. Throws if it is of another device.
  const Stream& stream_for(const Order& order);
  Task submit(Op op, const Order& order);

  // Ends when all have.
  [[nodiscard]] const Task& last() const noexcept { return last_; }

 private:
  Device device_;
  int priority_;
  std::optional<Stream> own_;  // made at first use, since inline calls need no thread
  std::optional<Stream> last_stream_;
  Task last_;
};

}  // namespace headrace
