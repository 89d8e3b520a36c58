// This file keeps a group's calls in order across streams.
#pragma once

#include <optional>

#include "headrace/group.h"
#include "headrace/op.h"

namespace headrace {

// Throws if `order` names a stream that is not on `device`.
void refuse_foreign_stream(const Order& order, Device device);

// Runs calls one after another, even if they are submitted to different streams. It is not
// thread-safe.
class CallQueue {
 public:
  explicit CallQueue(Device device = {}, int priority = 0) : device_(device), priority_(priority) {}

  // Returns the stream that a call with this order runs on. It throws if that is on another device.
  const Stream& stream_for(const Order& order);
  Task submit(Op op, const Order& order);

  // Returns a task that ends once all submitted calls have ended.
  [[nodiscard]] const Task& last() const noexcept { return last_; }

 private:
  Device device_;
  int priority_;
  std::optional<Stream> own_;  // It is made at first use, because inline calls need no thread.
  std::optional<Stream> last_stream_;
  Task last_;
};

}  // namespace headrace
