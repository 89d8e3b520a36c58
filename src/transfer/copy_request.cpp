#include "transfer/copy_request.h"

#include <algorithm>
#include <memory>
#include <utility>

#include "base/errors.h"
#include "base/process.h"
#include "runtime/range_set.h"
#include "runtime/stream_capture.h"
#include "runtime/unobserved.h"
#include "transfer/batched_copy.h"
#include "transfer/copy_queues.h"
#include "transfer/host_device_copy.h"
#include "transfer/overlap.h"

namespace headrace {
namespace {

Device device_of(std::span<const Tensor> tensors, const char* role) {
  for (const Tensor& tensor : tensors) {
    if (tensor.device != tensors.front().device) {
      fail(Kind::invalid, "the ", role, " of one call must be on one device, not on ",
           tensors.front().device.name(), " and ", tensor.device.name(),
           "; make one call for each device");
    }
  }
  return tensors.front().device;
}

std::shared_ptr<const void> owners_of(std::span<const Tensor> dst, std::span<const Tensor> src) {
  auto owners = std::make_shared<std::vector<std::shared_ptr<const void>>>();
  for (const auto tensors : {dst, src}) {
    for (const Tensor& tensor : tensors) {
      if (tensor.owner && (owners->empty() || owners->back() != tensor.owner)) {
        owners->push_back(tensor.owner);
      }
    }
  }
  return owners;
}

// Throws at once if the caller's own stream rejected the task, since the caller may never wait for
// it.
void throw_if_refused(const Task& task) {
  if (!task.device().is_host() && task.unreported_failure()) task.wait();
}

bool is_pinned(Range range, Device device) {
  std::int32_t pinned = 0;
  device.check(device.backend().is_pinned(device.index(), reinterpret_cast<void*>(range.begin),
                                          range.end - range.begin, &pinned));
  return pinned != 0;
}

Pinned how_pinned(std::span<const Tensor> tensors, Device device) {
  // One query suffices for views of one allocation, such as the results of one offload.
  const Range bounds = RangeSet(ranges_of(tensors)).bounds();
  if (bounds.empty() || is_pinned(bounds, device)) return Pinned::all;
  bool any_pinned = false;
  bool any_pageable = false;
  for (const Range range : ranges_of(tensors)) {
    if (!range.empty()) (is_pinned(range, device) ? any_pinned : any_pageable) = true;
  }
  if (!any_pageable) return Pinned::all;
  return any_pinned ? Pinned::some : Pinned::none;
}

// Returns a single op that performs the whole request.
Op whole_op(const CopyRequest& request, Device device) {
  Op op = batch_op(device, request.direction(), request.lowered());
  op.reads = ranges_of(request.src);
  op.writes = ranges_of(request.dst);
  op.holds = owners_of(request.dst, request.src);
  op.name = request.name;
  for (const Box& box : request.boxes) op.bytes += box.bytes();
  return op;
}

}  // namespace

Device CopyRequest::device() const {
  const Device to = device_of(dst, "destinations");
  const Device from = device_of(src, "sources");
  if (to != from && !to.is_host() && !from.is_host()) {
    fail(Kind::invalid, "cannot copy from ", from.name(), " to ", to.name(),
         " directly; offload, then reload");
  }
  refuse_overlap(dst, src);
  return to.is_host() ? from : to;
}

hr_direction CopyRequest::direction() const noexcept {
  if (dst.front().device == src.front().device) return HR_WITHIN_DEVICE;
  return dst.front().device.is_host() ? HR_TO_HOST : HR_FROM_HOST;
}

std::vector<hr_box> CopyRequest::lowered() const {
  std::vector<hr_box> all;
  all.reserve(boxes.size());
  for (const Box& box : boxes) box.lower(0, box.bytes(), all);
  return all;
}

Task CopyRequest::start(const Order& order) const {
  if (dst.empty()) return {};
  const Device on = device();
  if (order.stream && order.stream->device() != on) {
    fail(Kind::invalid, "a copy on ", on.name(), " cannot run on a stream of ",
         order.stream->device().name(), "; pass a stream of ", on.name());
  }
  const hr_direction way = direction();
  const Pinned pinned =
      way == HR_WITHIN_DEVICE ? Pinned::all : how_pinned(way == HR_TO_HOST ? dst : src, on);
  if (const auto capturing = capturing_stream(on, order.stream, order.follows)) {
    if (pinned == Pinned::all) return record(*capturing, whole_op(*this, on));
    fail(Kind::invalid, "a graph cannot capture a copy ", way == HR_TO_HOST ? "to" : "from",
         " pageable memory; pin the host's tensor");
  }

  std::size_t bytes = 0;
  for (const Box& box : boxes) bytes += box.bytes();
  const CopyQueue queue = CopyQueue::of(way, bytes);
  const Stream stream = order.stream ? *order.stream : side_stream(on, queue);
  std::vector<Task> marks = marks_on(order.follows, &stream);
  for (const Task& mark : marks) throw_if_refused(mark);
  Task task;
  if (way == HR_WITHIN_DEVICE) {
    Op op = whole_op(*this, on);
    op.after = std::move(marks);
    task = submit(stream, std::move(op));
  } else {
    task = start_host_device_copy(boxes,
                                  {stream, queue, pinned, std::move(marks), owners_of(dst, src)});
    // A stream that the caller named must wait for the whole copy, even if the last part runs on
    // the host.
    if (order.stream && task.device() != on) submit(stream, {.after = {task}});
  }
  if (std::ranges::count(order.follows, stream) > 0) throw_if_refused(task);
  return task;
}

Task CopyRequest::start_tracked(const Order& order) const {
  struct CopyFailures {
    std::shared_ptr<UnobservedFailures> failures = std::make_shared<UnobservedFailures>("a copy");
  };
  Task task = start(order);
  per_process<CopyFailures>().failures->track(task);
  return task;
}

}  // namespace headrace
