#include "comm/channel/host_channel.h"

#include <algorithm>
#include <array>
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

// A header is sent before each message, so that the receiver can refuse one of the wrong size or
// dtype.
struct MessageHeader {
  std::uint64_t digest = 0;
  std::uint64_t bytes = 0;
  std::int32_t tag = 0;
  DType dtype = DType::u8;
  bool on_host = true;
  std::array<char, 2> padding{};
};

int header_tag(int tag) { return 2 * (tag - HostChannel::private_tag); }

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
      engine_(std::move(engine)) {
  status.abort_on_failure(engine_);
}

Task HostChannel::start(const Request& request, const CallOptions& options,
                        std::shared_ptr<int> sender) {
  const PendingCall pending{&request, true, options.timeout, std::move(sender)};
  return request.is_message() ? start_message(pending, options)
                              : start_collective(pending, options);
}

Task HostChannel::announce(const Request& request, const CallOptions& options) {
  const PendingCall pending{&request, false, options.timeout};
  const CallOptions unordered{.blocking = options.blocking};
  return request.is_message() ? start_message(pending, unordered)
                              : start_collective(pending, unordered);
}

Task HostChannel::append(Op op, const Order& order) {
  const std::scoped_lock lock(calling_);
  return collectives_.submit(std::move(op), order);
}

Task HostChannel::start_collective(const PendingCall& pending, const CallOptions& options) {
  if (inline_thread_.load(std::memory_order_relaxed) == std::this_thread::get_id()) {
    fail(Kind::invalid, "a signal handler cannot use a group that is waiting; set a flag instead");
  }
  const std::scoped_lock lock(calling_);
  status.check();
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
  const std::tuple key(request.operation, request.peer,
                       pending.moves_data ? request.tag : private_tag);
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
  const Request& request = *pending.request;
  HostWait wait(status, request, pending.timeout);
  Tensor scratch;
  try {
    if (!pending.moves_data) {
      Call call{.peer = request.peer,
                .signature = request.signature(status.members.rank),
                .context = &wait};
      return request.is_message() ? exchange_header(pending, engine, call) : engine.run(call);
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
  const auto header = std::make_shared<MessageHeader>(
      call.signature.digest, bytes_of(sends ? request.in : request.out), request.tag,
      request.dtype(), request.device().is_host());
  const Piece piece{reinterpret_cast<std::byte*>(header.get()), sizeof(MessageHeader)};
  Call header_call{.operation = request.operation,
                   .peer = call.peer,
                   .tag = header_tag(pending.moves_data ? request.tag : private_tag),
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
  if (header->digest == call.signature.digest) return;

  const Members& members = status.members;
  const auto mismatch = std::make_exception_ptr(members.rank_error(
      {&call.peer, 1},
      text("sent ", header->bytes / size_of(header->dtype), " elements of ", name_of(header->dtype),
           header->on_host ? "" : " from a device", " with tag ", header->tag, ", but ",
           members.name(members.rank), " called ", call.context->describe())));
  status.unobserved->add(mismatch);  // The task of a receive on the host is not tracked.
  std::rethrow_exception(mismatch);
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
