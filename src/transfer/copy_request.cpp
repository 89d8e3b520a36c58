#include "transfer/copy_request.h"

#include <algorithm>
#include <memory>
#include <utility>

#include "base/errors.h"
#include "base/process.h"
#include "runtime/operation_scope.h"
#include "runtime/range_set.h"
#include "runtime/schedule_jitter.h"
#include "runtime/scheduler.h"
#include "runtime/stream_capture.h"
#include "runtime/unobserved.h"
#include "transfer/batched_copy.h"
#include "transfer/copy_chain.h"
#include "transfer/copy_queues.h"
#include "transfer/host_copy.h"
#include "transfer/host_device_copy.h"
#include "transfer/overlap.h"

namespace headrace {
namespace {

// A copy on the host is handed to another thread only if it takes much longer than waking that
// thread and being woken by it. Each run counts as at least `least_run_cost` bytes.
constexpr std::size_t most_bytes_in_caller = 8 << 20;
constexpr std::size_t least_run_cost = 8;
// A device makes copies of these sizes in a few microseconds, which is less than it takes to order
// one stream after another.
constexpr std::size_t brief_bytes_within_device = 4 << 20;
constexpr std::size_t brief_bytes_from_host = 64 << 10;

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
  const Range bounds =
      tensors.size() == 1 ? tensors.front().range() : RangeSet(ranges_of(tensors)).bounds();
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
Op whole_op(const CopyRequest& request, Device device, std::shared_ptr<const void> holds) {
  Op op = batch_op(device, request.direction(), request.lowered());
  op.reads = ranges_of(request.src);
  op.writes = ranges_of(request.dst);
  op.holds = std::move(holds);
  op.name = request.name;
  op.bytes = request.bytes();
  return op;
}

Access access_of(const CopyRequest& request) {
  return {RangeSet(ranges_of(request.src)), RangeSet(ranges_of(request.dst))};
}

// Returns true if a copy between pinned or device memory should run on the framework's stream that
// it follows. That needs no event between streams, and must not make the stream wait for anything.
bool suits_callers_stream(const CopyRequest& request, Device on, const Order& order) {
  if (order.stream || order.follows.size() != 1 || OperationScope::current() != nullptr) {
    return false;
  }
  const StreamState& caller = *order.follows.front().state();
  if (!caller.borrowed || caller.device != on || on.copy_blocks()) return false;
  // A copy to the host is never brief, since it may wait behind other libraries' offloads.
  const hr_direction way = request.direction();
  const bool is_brief = way == HR_WITHIN_DEVICE
                            ? request.bytes() <= brief_bytes_within_device
                            : way == HR_FROM_HOST && request.bytes() <= brief_bytes_from_host &&
                                  !CopyChain::is_any_long_pending();
  // Without a batched copy, each run is a call of its own.
  const bool is_one_call = on.backend().copy_boxes != nullptr;
  return is_brief && is_one_call &&
         (scheduler().is_clear() || scheduler().conflicts_only_on(&caller, access_of(request)));
}

Task queue_request(const CopyRequest& request, Device on, const Order& order,
                   std::shared_ptr<const void> holds) {
  if (order.stream && order.stream->device() != on) {
    fail(Kind::invalid, "a copy on ", on.name(), " cannot run on a stream of ",
         order.stream->device().name(), "; pass a stream of ", on.name());
  }
  const hr_direction way = request.direction();
  const auto host_end = way == HR_TO_HOST ? request.dst : request.src;
  const Pinned pinned = way == HR_WITHIN_DEVICE ? Pinned::all : how_pinned(host_end, on);
  if (const auto capturing = capturing_stream(on, order.stream, order.follows)) {
    if (pinned == Pinned::all) return record(*capturing, whole_op(request, on, std::move(holds)));
    fail(Kind::invalid, "a graph cannot capture a copy ", way == HR_TO_HOST ? "to" : "from",
         " pageable memory; pin the host's tensor");
  }

  const CopyQueue queue = CopyQueue::of(way, request.bytes());
  if (pinned == Pinned::all && suits_callers_stream(request, on, order)) {
    Op op = whole_op(request, on, std::move(holds));
    if (way != HR_WITHIN_DEVICE) op.name = queue.name();
    Task task = submit_brief(order.follows.front(), std::move(op));
    throw_if_refused(task);
    return task;
  }
  const Stream stream = order.stream ? *order.stream : side_stream(on, queue);
  std::vector<Task> marks = marks_on(order.follows, &stream);
  for (const Task& mark : marks) throw_if_refused(mark);
  Task task;
  if (way == HR_WITHIN_DEVICE) {
    Op op = whole_op(request, on, std::move(holds));
    op.after = std::move(marks);
    task = submit(stream, std::move(op));
    if (on.is_host() && task.state()) task.state()->takes_help = true;
  } else {
    task = start_host_device_copy(request.boxes,
                                  {stream, queue, pinned, std::move(marks), std::move(holds)});
    // A stream that the caller named must wait for the whole copy, even if the last part runs on
    // the host.
    if (order.stream && task.device() != on) submit(stream, {.after = {task}});
  }
  if (std::ranges::count(order.follows, stream) > 0) throw_if_refused(task);
  return task;
}

}  // namespace

Device CopyRequest::device() const {
  const Device to = device_of(dst, "destinations");
  const Device from = device_of(src, "sources");
  if (to != from && !to.is_host() && !from.is_host()) {
    fail(Kind::invalid, "cannot copy from ", from.name(), " to ", to.name(),
         " directly; offload, then reload");
  }
  if (!dst_is_new) refuse_overlap(dst, src);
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

std::size_t CopyRequest::bytes() const noexcept {
  std::size_t total = 0;
  for (const Box& box : boxes) total += box.bytes();
  return total;
}

Task CopyRequest::start(const Order& order) const {
  return dst.empty() ? Task() : queue_request(*this, device(), order, owners_of(dst, src));
}

Task CopyRequest::start_tracked(const Order& order) const {
  if (dst.empty()) return {};
  const Device on = device();
  if (!should_run_now(on, order)) return queue_tracked(on, order, owners_of(dst, src));
  run_now();
  return {};
}

bool CopyRequest::should_run_now(Device on, const Order& order) const {
  if (!on.is_host() || order.stream || !order.follows.empty()) return false;
  if (OperationScope::current() != nullptr || ScheduleJitter::is_on()) return false;
  std::size_t cost = 0;
  for (const Box& box : boxes) {
    const bool has_short_runs = box.run() < least_run_cost;
    cost += has_short_runs ? box.bytes() / box.run() * least_run_cost : box.bytes();
  }
  if (cost >= most_bytes_in_caller) return false;
  if (scheduler().is_clear()) return true;
  // The race check sees only tasks, so while others are pending it needs this to be one too.
  if (RaceCheck::is_on() && !scheduler().is_idle()) return false;
  return scheduler().conflicts_only_on(nullptr, access_of(*this));
}

void CopyRequest::run_now() const {
  const timeline::Span span(name, timeline::is_on() ? bytes() : 0);
  copy_on_host(lowered());
}

Task CopyRequest::queue_tracked(Device on, const Order& order,
                                std::shared_ptr<const void> holds) const {
  struct CopyFailures {
    std::shared_ptr<UnobservedFailures> failures = std::make_shared<UnobservedFailures>("a copy");
  };
  Task task = queue_request(*this, on, order, std::move(holds));
  per_process<CopyFailures>().failures->track(task);
  return task;
}

}  // namespace headrace
