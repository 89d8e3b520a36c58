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

// Goes ahead of each message, so that the receiver never takes one of the wrong size or type.
struct Envelope {
  std::uint64_t digest = 0;
  std::uint64_t bytes = 0;
  std::int32_t tag = 0;
  DType dtype = DType::u8;
  bool on_host = true;
  std::array<char, 2> padding{};
};

int envelope_tag(int tag) { return 2 * (tag - HostChannel::private_tag); }

class CallerMark {
 public:
  explicit CallerMark(std::atomic<std::thread::id>& caller) : caller_(caller) {
    caller_.store(std::this_thread::get_id(), std::memory_order_relaxed);
  }
  CallerMark(const CallerMark&) = delete;
  CallerMark& operator=(const CallerMark&) = delete;
  ~CallerMark() { caller_.store({}, std::memory_order_relaxed); }

 private:
  std::atomic<std::thread::id>& caller_;
};

}  // namespace

struct HostChannel::Queued {
  Queued(std::shared_ptr<HostChannel> on, Errand given)
      : channel(std::move(on)), request(*given.request), errand(std::move(given)) {
    errand.request = &*request;
  }
  Queued(const Queued&) = delete;
  Queued& operator=(const Queued&) = delete;

  // The other ranks would take our next call for this one.
  ~Queued() {
    if (ran) return;
    const std::string call = request->describe(channel->health.members);
    channel->health.give_up(text("left out ", call, ", after a failure of the work before it"));
  }

  std::shared_ptr<HostChannel> channel;
  KeptRequest request;
  Errand errand;
  bool ran = false;
};

HostChannel::HostChannel(std::unique_ptr<Engine> engine, Members members, GroupOptions options)
    : health(std::move(members), std::move(options)),
      traits(engine->traits()),
      engine_(std::move(engine)) {
  health.watch(engine_);
}

Task HostChannel::start(const Request& request, const CallOptions& options,
                        std::shared_ptr<int> sender) {
  const Errand errand{&request, true, options.timeout, std::move(sender)};
  return request.is_message() ? start_message(errand, options) : start_collective(errand, options);
}

Task HostChannel::announce(const Request& request, const CallOptions& options) {
  const Errand errand{&request, false, options.timeout};
  const CallOptions unordered{.blocking = options.blocking};
  return request.is_message() ? start_message(errand, unordered)
                              : start_collective(errand, unordered);
}

Task HostChannel::append(Op op, const Order& order) {
  const std::scoped_lock lock(calling_);
  return collectives_.submit(std::move(op), order);
}

Task HostChannel::start_collective(const Errand& errand, const CallOptions& options) {
  if (inline_caller_.load(std::memory_order_relaxed) == std::this_thread::get_id()) {
    fail(Kind::invalid, "a signal handler cannot call a collective while another is waiting");
  }
  const std::scoped_lock lock(calling_);
  health.check();
  if (!options.blocking || options.order.stream)
    return enqueue(errand, collectives_, options.order);
  const CallerMark mark(inline_caller_);
  await_turn(errand.moves_data ? *errand.request : Request(), collectives_.last(), options.order);
  run_inline(errand, *engine_);
  return {};
}

Task HostChannel::start_message(const Errand& errand, const CallOptions& options) {
  const Request& request = *errand.request;
  const std::tuple key(request.operation, request.peer,
                       errand.moves_data ? request.tag : private_tag);
  std::unique_lock lock(mutex_);
  health.check();
  auto route = std::ranges::find(routes_, key, &Route::key);
  if (route == routes_.end()) {
    route =
        std::ranges::find_if(routes_, [](const Route& each) { return each.line.last().done(); });
    if (route == routes_.end()) route = routes_.emplace(route);
    route->key = key;
  }
  if (!options.blocking || options.order.stream) return enqueue(errand, route->line, options.order);
  const Task last = route->line.last();
  lock.unlock();
  await_turn(request, last, options.order);
  run_inline(errand, *engine());
  return {};
}

Task HostChannel::enqueue(const Errand& errand, Line& line, const Order& order) {
  line.stream_for(order);  // refuses a wrong stream before the call counts as made
  const auto queued = std::make_shared<Queued>(shared_from_this(), errand);
  Op op = errand.moves_data ? errand.request->declaration() : Op();
  op.run = [this, queued] {
    queued->ran = true;
    run(queued->errand, *engine());
  };
  return line.submit(std::move(op), order);
}

void HostChannel::await_turn(const Request& request, const Task& last, const Order& order) const {
  if (scheduler().is_clear() && order.follows.empty()) return;
  health.settle(last);
  for (const Task& mark : marks_on(order.follows)) {
    health.settle(mark);
    mark.wait();
  }
  Op access = request.declaration();
  for (auto& [state, shares_failure] : scheduler().conflicts(
           {RangeSet(std::move(access.reads)), RangeSet(std::move(access.writes))})) {
    const Task earlier(std::move(state));
    health.settle(earlier);
    if (shares_failure) earlier.wait();
  }
}

void HostChannel::run_inline(const Errand& errand, Engine& engine) {
  const Request& request = *errand.request;
  if (!errand.moves_data) return run(errand, engine);
  if (OperationScope* scope = OperationScope::current(); scope != nullptr && RaceCheck::is_on()) {
    scope->touch(request.declaration());
  }
  const timeline::Span span(name_of(request.operation),
                            timeline::is_on() ? request.declaration().bytes : 0);
  run(errand, engine);
}

void HostChannel::run(const Errand& errand, Engine& engine) {
  health.check();
  const Request& request = *errand.request;
  Patience patience(health, request, errand.timeout);
  Tensor scratch;
  try {
    if (!errand.moves_data) {
      Call call{
          .peer = request.peer, .claim = request.claim(health.members.rank), .caller = &patience};
      return request.is_message() ? exchange_envelope(errand, engine, call) : engine.run(call);
    }
    Arrangement arranged(request, health.members.rank, traits.takes_pieces);
    Call& call = arranged.call;
    call.caller = &patience;
    if (const std::size_t bytes = arranged.scratch_bytes(); bytes > 0) {
      scratch = empty(DType::u8, {static_cast<std::int64_t>(bytes)});
      arranged.use(static_cast<std::byte*>(scratch.data));
      copy_now(arranged.packing, false);
    }
    if (request.is_message()) exchange_envelope(errand, engine, call);
    if (!request.is_message() || call.in.bytes + call.out.bytes > 0) engine.run(call);
    if (!arranged.unpacking.empty()) copy_now(arranged.unpacking, false);
  } catch (const Disagreement&) {
    throw;
  } catch (...) {
    health.fail(std::current_exception());
    if (!traits.takes_pieces) {
      abandon(std::make_shared<KeptRequest>(request));
      abandon(scratch.owner);
    }
    throw;
  }
}

// Leaves `call` ready for the message itself.
void HostChannel::exchange_envelope(const Errand& errand, Engine& engine, Call& call) const {
  const Request& request = *errand.request;
  const bool sends = request.operation == Operation::send;
  const auto envelope =
      std::make_shared<Envelope>(call.claim.digest, bytes_of(sends ? request.in : request.out),
                                 request.tag, request.dtype(), request.device().is_host());
  const Piece piece{reinterpret_cast<std::byte*>(envelope.get()), sizeof(Envelope)};
  Call ahead{.operation = request.operation,
             .peer = call.peer,
             .tag = envelope_tag(errand.moves_data ? request.tag : private_tag),
             .caller = call.caller};
  (sends ? ahead.in : ahead.out) = {{&piece, 1}, piece.bytes};
  try {
    engine.run(ahead);
  } catch (...) {
    abandon(envelope);
    throw;
  }
  call.peer = ahead.peer;
  call.tag = ahead.tag + 1;
  if (errand.sender) *errand.sender = ahead.peer;
  if (envelope->digest == call.claim.digest) return;

  const Members& members = health.members;
  const auto mismatch = std::make_exception_ptr(members.blame(
      {&call.peer, 1}, text("sent ", envelope->bytes / size_of(envelope->dtype), " elements of ",
                            name_of(envelope->dtype), envelope->on_host ? "" : " from a device",
                            " with tag ", envelope->tag, ", but ", members.name(members.rank),
                            " called ", call.caller->describe())));
  health.unobserved->add(mismatch);  // the task of a receive on the host is not tracked
  std::rethrow_exception(mismatch);
}

std::shared_ptr<Engine> HostChannel::engine() {
  const std::scoped_lock lock(mutex_);
  if (!engine_) health.check();
  return engine_;
}

void HostChannel::check() {
  health.check();
  engine()->check();
}

void HostChannel::close() {
  if (inline_caller_ == std::this_thread::get_id()) {  // a signal handler, with the engine in use
    health.give_up("has left the group");
    return;
  }
  const std::scoped_lock lock(calling_);
  std::vector<Task> pending{collectives_.last()};
  {
    const std::scoped_lock routes_lock(mutex_);
    for (const Route& route : routes_) pending.push_back(route.line.last());
  }
  for (const Task& task : pending) task.settle();
  health.retire();

  const std::scoped_lock routes_lock(mutex_);
  engine_ = nullptr;
  routes_.clear();
  collectives_ = Line();
}

}  // namespace headrace
