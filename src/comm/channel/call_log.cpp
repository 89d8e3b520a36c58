#include "comm/channel/call_log.h"

#include <algorithm>
#include <array>
#include <utility>

#include "base/digest.h"
#include "base/errors.h"
#include "base/process.h"

namespace headrace {
namespace {

constexpr std::chrono::milliseconds period_in_shared_memory{20};
constexpr std::chrono::milliseconds period_on_a_network{250};

// The ranks take the minimum of each word. A digest is sent with its complement, so that the two
// minima are each other's complements only if all ranks had the same digest.
struct BatchSummary {
  std::int64_t calls;
  std::int64_t digest;
  std::int64_t complement;
};

struct HeaderBlock {
  std::uint64_t count = 0;
  std::array<MessageHeader, 64> headers{};
};

// Combines the signatures of several calls. The balances are weighted, so that an excess in one
// call cannot make up for a shortfall in another.
CallSignature signature_of(std::span<const std::shared_ptr<const LoggedCall>> calls, int rank) {
  Digest digest;
  std::uint64_t balance = 0;
  for (std::uint64_t weight = 1; const auto& call : calls) {
    const CallSignature each = call->request->signature(rank);
    digest.add(each.digest);
    balance += each.balance * weight;
    weight += 2;
  }
  return {digest.value(), balance};
}

// Applies a call's timeout to its comparison. The timeout starts late, because a rank that has made
// the call in time may not have begun to compare it.
class ComparisonWait final : public CallContext {
 public:
  ComparisonWait(GroupStatus& status, std::chrono::nanoseconds period, const LoggedCall& call,
                 const CallLog::Poll& poll)
      : wait_(status, *call.request, call.timeout), grace_(2 * period), poll_(poll) {}

  void keep_waiting(std::chrono::nanoseconds waited, std::span<const int> absent) override {
    wait_.check(waited - grace_, absent);
    wait_.notify(waited, absent);
    if (poll_) poll_();
  }
  [[nodiscard]] std::chrono::nanoseconds timeout() const override { return wait_.timeout(); }
  [[nodiscard]] std::string describe() const override { return wait_.describe(); }

 private:
  HostWait wait_;
  std::chrono::nanoseconds grace_;
  const CallLog::Poll& poll_;
};

}  // namespace

// Of the host's engines, only that of shared memory takes pieces.
CallLog::CallLog(GroupStatus& status, const std::shared_ptr<Engine>& engine)
    : is_eager(engine->traits().takes_pieces),
      period(is_eager ? period_in_shared_memory : period_on_a_network),
      status_(status),
      engine_(engine) {}

std::uint64_t CallLog::add(std::shared_ptr<const LoggedCall> call, Task after) {
  if (status_.members.size() == 1) return 0;
  const std::scoped_lock lock(mutex_);
  entries_.push_back({std::move(call), std::move(after)});
  return ++added_;
}

void CallLog::compare_through(std::uint64_t number, const Poll& poll) {
  while (!is_compared(number)) {
    status_.check();
    std::unique_lock lock(mutex_);
    if (is_compared(number)) return;
    if (is_comparing_) {
      batch_ended_.wait_for(lock, period_in_shared_memory);
      lock.unlock();
    } else if (const Task after = entries_.front().after; !after.done()) {
      lock.unlock();
      std::ignore = after.settle_for(period_in_shared_memory);
    } else {
      compare_batch(lock, poll);
      continue;
    }
    status_.allow_interrupt();
    if (poll) poll();
  }
}

// A batch ends where a collective on the host comes between two calls.
void CallLog::compare_batch(std::unique_lock<std::mutex>& lock, const Poll& poll) {
  std::vector<std::shared_ptr<const LoggedCall>> batch;
  for (const auto& [call, after] : entries_) {
    if (after.state() != entries_.front().after.state()) break;
    batch.push_back(call);
  }
  is_comparing_ = true;
  lock.unlock();

  std::size_t count = 0;
  const auto failure = attempt([&] {
    const auto engine = engine_.lock();
    status_.check();  // The engine goes only after the group has closed.
    try {
      const Request& oldest = *batch.front()->request;
      if (!oldest.is_message()) {
        count = compare_collectives(batch, *engine, poll);
      } else if (oldest.operation == Operation::send) {
        count = send_headers(batch, *engine, poll);
      } else {
        count = check_headers(batch, *engine, poll);
      }
    } catch (const CallMismatch&) {
      // The call's task may have ended, and so cannot report this.
      if (!is_eager) status_.unobserved->add(std::current_exception());
      throw;
    }
  });
  if (failure) status_.fail(failure);

  lock.lock();
  entries_.erase(entries_.begin(), entries_.begin() + static_cast<std::ptrdiff_t>(count));
  compared_ += count;
  is_comparing_ = false;
  batch_ended_.notify_all();
  if (failure) std::rethrow_exception(failure);
}

template <typename Data>
void CallLog::exchange(Call call, Data& data, const LoggedCall& logged, Engine& engine,
                       const Poll& poll) const {
  const auto owned = std::make_shared<Data>(data);  // An engine that fails may go on using it.
  const Piece piece{reinterpret_cast<std::byte*>(owned.get()), sizeof(Data)};
  const Side side{{&piece, 1}, piece.bytes};
  if (call.operation != Operation::receive) call.in = side;
  if (call.operation != Operation::send) call.out = side;
  ComparisonWait wait(status_, period, logged, poll);
  call.context = &wait;
  try {
    engine.run(call);
  } catch (...) {
    abandon(owned);
    throw;
  }
  data = *owned;
}

// The first exchange has the signature of the oldest call, so the engine reports a rank that makes
// another call there, on the host too. It also finds how many calls all ranks have made. If those
// differ somewhere, they are compared one by one, so that the error shows the calls that differ.
std::size_t CallLog::compare_collectives(Batch batch, Engine& engine, const Poll& poll) const {
  const int rank = status_.members.rank;
  const auto digest = static_cast<std::int64_t>(signature_of(batch, rank).digest);
  BatchSummary least{std::ssize(batch), digest, ~digest};
  exchange({.operation = Operation::all_reduce,
            .dtype = DType::i64,
            .reduction = Reduction::min,
            .signature = batch.front()->request->signature(rank)},
           least, *batch.front(), engine, poll);

  const Batch common = batch.first(static_cast<std::size_t>(least.calls));
  const Batch rest = common.subspan(1);
  const auto has_shares = [](const auto& call) { return !call->request->in_shares.empty(); };
  const bool is_settled =
      least.digest == ~least.complement && std::ranges::none_of(rest, has_shares);
  if (rest.empty() || is_settled) return common.size();

  const auto compare = [&](CallSignature signature, const LoggedCall& logged) {
    ComparisonWait wait(status_, period, logged, poll);
    Call call{.signature = signature, .context = &wait};
    engine.run(call);
  };
  try {
    compare(signature_of(rest, rank), *rest.front());
  } catch (const CallMismatch&) {
    for (const auto& call : rest) compare(call->request->signature(rank), *call);
    throw;
  }
  return common.size();
}

std::size_t CallLog::send_headers(Batch batch, Engine& engine, const Poll& poll) const {
  HeaderBlock block;
  block.count = std::min(batch.size(), block.headers.size());
  std::ranges::transform(batch.first(block.count), block.headers.begin(),
                         [](const auto& call) { return MessageHeader::of(*call->request); });
  const LoggedCall& oldest = *batch.front();
  exchange(
      {.operation = Operation::send, .peer = oldest.request->peer, .tag = header_tag(private_tag)},
      block, oldest, engine, poll);
  return block.count;
}

std::size_t CallLog::check_headers(Batch batch, Engine& engine, const Poll& poll) {
  const int sender = batch.front()->request->peer;
  if (early_headers_.empty()) {
    HeaderBlock block;
    exchange({.operation = Operation::receive, .peer = sender, .tag = header_tag(private_tag)},
             block, *batch.front(), engine, poll);
    early_headers_.assign(block.headers.begin(), block.headers.begin() + block.count);
  }
  const Batch common = batch.first(std::min(batch.size(), early_headers_.size()));
  for (const auto& call : common) {
    early_headers_.front().check(*call->request, sender, status_);
    early_headers_.pop_front();
  }
  return common.size();
}

}  // namespace headrace
