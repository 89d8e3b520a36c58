#include "comm/channel/host_channel.h"

#include <algorithm>
#include <utility>

#include "base/errors.h"
#include "comm/channel/packed_call.h"
#include "headrace/memory.h"
#include "runtime/operation_scope.h"
#include "runtime/scheduler.h"
#include "trace/timeline.h"
#include "transfer/batched_copy.h"
#include "transfer/copy_queues.h"

namespace headrace {
namespace {

class ThreadMark {
 public:
  explicit ThreadMark(std::atomic<std::thread::id>& owner) : owner_(owner) {
    owner_.store(std::this_thread::get_id(), std::memory_order_relaxed);
  }
  ThreadMark(const ThreadMark&) = delete;
  ThreadMark& operator=(const ThreadMark&) = delete;
  ~ThreadMark() { owner_.store({}, std::memory_order_relaxed); }

 private:
  std::atomic<std::thread::id>& owner_;
};

}  // namespace

struct HostChannel::Queued {
  Queued(std::shared_ptr<HostChannel> on, PendingCall given)
      : channel(std::move(on)), request(*given.request), pending(std::move(given)) {
    pending.request = &*request;
  }
  Queued(const Queued&) = delete;
  Queued& operator=(const Queued&) = delete;

  // Fails the group if the call never ran, because the other ranks would mistake this rank's next
  // call for it.
  ~Queued() {
    if (ran) return;
    const std::string call = request->describe(channel->status.members);
    channel->status.fail_this_rank(
        text("left out ", call, ", after a failure of the work before it"));
  }

  std::shared_ptr<HostChannel> channel;
  OwnedRequest request;
  PendingCall pending;
  bool ran = false;
};

HostChannel::HostChannel(std::unique_ptr<Engine> engine, Members members, GroupOptions options)
    : status(std::move(members), std::move(options)),
      traits(engine->traits()),
      engine_(std::move(engine)),
      device_log_(std::make_shared<CallLog>(status, engine_)) {
  status.abort_on_failure(engine_);
}

Task HostChannel::start(const Request& request, const CallOptions& options,
                        std::shared_ptr<int> sender) {
  const PendingCall pending{&request, true, options.timeout, std::move(sender)};
  return request.is_message() ? start_message(pending, options)
                              : start_collective(pending, options);
}

void HostChannel::meet_at(const Request& request, std::optional<std::chrono::nanoseconds> timeout) {
  start_collective({&request, false, timeout}, {.blocking = true});
}

std::uint64_t HostChannel::log_collective(std::shared_ptr<const LoggedCall> call) {
  const auto lock = lock_collectives();
  return device_log_->add(std::move(call), collectives_.last());
}

std::shared_ptr<CallLog> HostChannel::new_message_log() {
  return std::make_shared<CallLog>(status, engine());
}

Task HostChannel::append(Op op, const Order& order) {
  const std::scoped_lock lock(calling_);
  return collectives_.submit(std::move(op), order);
}

std::unique_lock<std::mutex> HostChannel::lock_collectives() {
  if (inline_thread_.load(std::memory_order_relaxed) == std::this_thread::get_id()) {
    fail(Kind::invalid, "a signal handler cannot use a group that is waiting; set a flag instead");
  }
  std::unique_lock lock(calling_);
  status.check();
  return lock;
}

Task HostChannel::start_collective(PendingCall pending, const CallOptions& options) {
  const auto lock = lock_collectives();
  pending.logged_before = device_log_->added();
  if (!options.blocking || options.order.stream)
    return enqueue(pending, collectives_, options.order);
  const ThreadMark mark(inline_thread_);
  await_dependencies(pending.moves_data ? *pending.request : Request(), collectives_.last(),
                     options.order);
  run_inline(pending, *engine_);
  return {};
}

Task HostChannel::start_message(const PendingCall& pending, const CallOptions& options) {
  const Request& request = *pending.request;
  const std::tuple key(request.operation, request.peer, request.tag);
  std::unique_lock lock(mutex_);
  status.check();
  auto route = std::ranges::find(routes_, key, &Route::key);
  if (route == routes_.end()) {
    route =
        std::ranges::find_if(routes_, [](const Route& each) { return each.queue.last().done(); });
    if (route == routes_.end()) route = routes_.emplace(route);
    route->key = key;
  }
  if (!options.blocking || options.order.stream)
    return enqueue(pending, route->queue, options.order);
  const Task last = route->queue.last();
  lock.unlock();
  await_dependencies(request, last, options.order);
  run_inline(pending, *engine());
  return {};
}

Task HostChannel::enqueue(const PendingCall& pending, CallQueue& queue, const Order& order) {
  queue.stream_for(order);  // This refuses a wrong stream before the call counts as made.
  const auto queued = std::make_shared<Queued>(shared_from_this(), pending);
  Op op = pending.moves_data ? pending.request->declaration() : Op();
  op.run = [this, queued] {
    queued->ran = true;
    run(queued->pending, *engine());
  };
  return queue.submit(std::move(op), order);
}

void HostChannel::await_dependencies(const Request& request, const Task& last,
                                     const Order& order) const {
  if (scheduler().is_clear() && order.follows.empty()) return;
  status.settle(last);
  for (const Task& mark : marks_on(order.follows)) {
    status.settle(mark);
    mark.wait();
  }
  Op access = request.declaration();
  for (auto& [state, shares_failure] : scheduler().conflicts(
           {RangeSet(std::move(access.reads)), RangeSet(std::move(access.writes))})) {
    const Task earlier(std::move(state));
    status.settle(earlier);
    if (shares_failure) earlier.wait();
  }
}

void HostChannel::run_inline(const PendingCall& pending, Engine& engine) {
  const Request& request = *pending.request;
  if (!pending.moves_data) return run(pending, engine);
  if (OperationScope* scope = OperationScope::current(); scope != nullptr && RaceCheck::is_on()) {
    scope->touch(request.declaration());
  }
  const timeline::Span span(name_of(request.operation),
                            timeline::is_on() ? request.declaration().bytes : 0);
  run(pending, engine);
}

void HostChannel::run(const PendingCall& pending, Engine& engine) {
  status.check();
  device_log_->compare_through(pending.logged_before);
  const Request& request = *pending.request;
  HostWait wait(status, request, pending.timeout);
  Tensor scratch;
  try {
    if (!pending.moves_data) {
      Call call{.signature = request.signature(status.members.rank), .context = &wait};
      return engine.run(call);
    }
    PackedCall packed(request, status.members.rank, traits.takes_pieces);
    Call& call = packed.call;
    call.context = &wait;
    if (const std::size_t bytes = packed.scratch_bytes(); bytes > 0) {
      scratch = empty(DType::u8, {static_cast<std::int64_t>(bytes)});
      packed.use(static_cast<std::byte*>(scratch.data));
      copy_now(packed.packing, false);
    }
    if (request.is_message()) exchange_header(pending, engine, call);
    if (!request.is_message() || call.in.bytes + call.out.bytes > 0) engine.run(call);
    if (!packed.unpacking.empty()) copy_now(packed.unpacking, false);
  } catch (const CallMismatch&) {
    throw;
  } catch (...) {
    status.fail(std::current_exception());
    if (!traits.takes_pieces) {
      abandon(std::make_shared<OwnedRequest>(request));
      abandon(scratch.owner);
    }
    throw;
  }
}

// Sends or receives a message's header, and throws if it does not match. It sets the peer and tag
// of `call` for the payload.
void HostChannel::exchange_header(const PendingCall& pending, Engine& engine, Call& call) const {
  const Request& request = *pending.request;
  const bool sends = request.operation == Operation::send;
  const auto header = std::make_shared<MessageHeader>(MessageHeader::of(request));
  const Piece piece{reinterpret_cast<std::byte*>(header.get()), sizeof(MessageHeader)};
  Call header_call{.operation = request.operation,
                   .peer = call.peer,
                   .tag = header_tag(request.tag),
                   .context = call.context};
  (sends ? header_call.in : header_call.out) = {{&piece, 1}, piece.bytes};
  try {
    engine.run(header_call);
  } catch (...) {
    abandon(header);
    throw;
  }
  call.peer = header_call.peer;
  call.tag = header_call.tag + 1;
  if (pending.sender) *pending.sender = header_call.peer;
  if (!sends) header->check(request, call.peer, status);
}

std::shared_ptr<Engine> HostChannel::engine() {
  const std::scoped_lock lock(mutex_);
  if (!engine_) status.check();
  return engine_;
}

void HostChannel::check() {
  status.check();
  engine()->check();
}

void HostChannel::close() {
  // A signal handler has interrupted a call, so the engine is in use.
  if (inline_thread_ == std::this_thread::get_id()) {
    status.fail_this_rank("has left the group");
    return;
  }
  const std::scoped_lock lock(calling_);
  std::vector<Task> pending{collectives_.last()};
  {
    const std::scoped_lock routes_lock(mutex_);
    for (const Route& route : routes_) pending.push_back(route.queue.last());
  }
  for (const Task& task : pending) task.settle();
  status.mark_closed();

  const std::scoped_lock routes_lock(mutex_);
  engine_ = nullptr;
  routes_.clear();
  collectives_ = CallQueue();
}

}  // namespace headrace
