#include "comm/channel/call_queue.h"

#include <utility>

#include "base/errors.h"
#include "runtime/scheduler.h"
#include "transfer/copy_queues.h"

namespace headrace {

void refuse_foreign_stream(const Order& order, Device device) {
  if (order.stream && order.stream->device() != device) {
    fail(Kind::invalid, "a call on ", device.name(), " cannot run on a stream of ",
         order.stream->device().name());
  }
}

const Stream& CallQueue::stream_for(const Order& order) {
  refuse_foreign_stream(order, device_);
  if (order.stream) return *order.stream;
  return own_ ? *own_ : own_.emplace(device_, priority_, "group");
}

Task CallQueue::submit(Op op, const Order& order) {
  const Stream& stream = stream_for(order);
  for (Task& mark : marks_on(order.follows, &stream)) op.after.push_back(std::move(mark));
  // On the host, the call follows a mark on the previous stream, so that it does not inherit the
  // previous call's failure. On a device it follows the call itself, because a mark would also
  // follow the work that the framework has queued since.
  if (last_stream_ && last_stream_ != stream && !last_.done()) {
    op.after.push_back(device_.is_host() ? headrace::submit(*last_stream_, {}) : last_);
  }
  last_ = device_.is_host() ? headrace::submit(stream, std::move(op))
                            : submit_brief(stream, std::move(op));
  last_stream_ = stream;
  return last_;
}

}  // namespace headrace
