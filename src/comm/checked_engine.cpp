#include "comm/checked_engine.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <cstring>
#include <utility>

#include "base/errors.h"
#include "base/process.h"
#include "comm/common/failure_store.h"
#include "comm/common/wait_notice.h"
#include "headrace/memory.h"
#include "memory/pages.h"
#include "simd/kernels.h"

namespace headrace {
namespace {

using std::chrono::nanoseconds;

constexpr std::size_t description_bytes = 512;
// When a connection breaks, the surviving ranks have this long to report their progress.
constexpr std::chrono::seconds progress_report_time{1};
// A rank that has waited this long reports its progress and polls the store. This must be shorter
// than `progress_report_time`.
constexpr nanoseconds slow_wait_time = std::chrono::milliseconds(500);
constexpr std::chrono::milliseconds store_poll_interval{50};

// Returns whether the error has its cause on this rank, so that no other rank should be named.
bool is_local_error(const std::exception& error) {
  const auto* ours = dynamic_cast<const Error*>(&error);
  return ours != nullptr && (ours->kind() == Kind::invalid || ours->kind() == Kind::memory);
}

// Wraps a call's context, to poll the store during a long wait and to record whether the context
// ended the wait.
class WaitObserver final : public CallContext {
 public:
  // During a long wait, `poll_store` is called periodically with the number of earlier polls.
  WaitObserver(CallContext& context, std::function<void(int)> poll_store)
      : context_(context), poll_store_(std::move(poll_store)) {}

  void keep_waiting(nanoseconds waited, std::span<const int> /*absent*/) override {
    context_threw = true;
    // Finding the absent ranks reads a key for every rank, so it is done only when the wrapped
    // context is about to print a notice. Both use the same schedule.
    const bool needs_names = find_absent && notice_.is_due(waited);
    context_.keep_waiting(waited, needs_names ? find_absent() : awaited);
    const auto now = std::chrono::steady_clock::now();
    if (waited >= std::min({slow_wait_time, timeout() / 4, wait_notice_delay() / 4}) &&
        now >= next_poll_) {
      next_poll_ = now + store_poll_interval;
      poll_store_(polls_++);
    }
    context_threw = false;
  }
  [[nodiscard]] nanoseconds timeout() const override { return context_.timeout(); }
  [[nodiscard]] std::string describe() const override { return context_.describe(); }

  std::vector<int> awaited;
  std::function<std::vector<int>()> find_absent;  // It is set only in a collective.
  bool context_threw = false;

 private:
  CallContext& context_;
  std::function<void(int)> poll_store_;
  std::chrono::steady_clock::time_point next_poll_;
  int polls_ = 0;
  WaitNotice notice_;
};

class CheckedEngine final : public Engine {
 public:
  CheckedEngine(std::unique_ptr<Engine> network, PrefixStore store, Members members)
      : network_(std::move(network)),
        members_(std::move(members)),
        failures_(std::move(store), members_) {}

  [[nodiscard]] Traits traits() const noexcept override { return {network_->traits().name}; }
  [[nodiscard]] bool reduces(DType, Reduction) const noexcept override { return true; }
  void check() override { failures_.check_one_rank(checks_++ % members_.size()); }
  void abort(const std::exception_ptr& cause) noexcept override {
    // The reason is published first, so that ranks can read it when their connections break.
    failures_.publish_abort(cause);
    network_->abort(cause);
  }

  void run(Call& call) override {
    const bool is_message =
        call.operation == Operation::send || call.operation == Operation::receive;
    is_message ? run_message(call) : run_collective(call);
  }

 private:
  void run_message(Call& given);
  void run_collective(const Call& given);
  void check_signatures(const Call& call);
  void execute(Call call);
  void reduce_locally(const Call& call);
  // Runs an extra call on the network engine, as part of the user's call.
  void internal_call(Call call, std::span<std::byte> in, std::span<std::byte> out);

  [[nodiscard]] std::size_t ranks() const noexcept { return members_.job_ranks.size(); }
  std::span<std::byte> scratch(std::size_t bytes);

  std::unique_ptr<Engine> network_;
  Members members_;
  FailureStore failures_;
  std::uint64_t calls_ = 0;
  std::atomic<int> checks_ = 0;
  // The engine owns this buffer, because an abandoned network call may write to it later.
  std::shared_ptr<Tensor> scratch_ = std::make_shared<Tensor>();
};

void CheckedEngine::run_message(Call& given) {
  WaitObserver observer(*given.context, [this](int poll) { failures_.check_one_rank(poll); });
  if (given.peer != any_rank) observer.awaited = {given.peer};
  Call call = given;
  call.context = &observer;
  try {
    network_->run(call);
  } catch (const std::exception& error) {
    if (observer.context_threw || is_local_error(error)) throw;
    failures_.check_all_ranks();
    throw members_.rank_error(observer.awaited,
                              text("dropped out of ", observer.describe(), ": ", error.what()));
  }
  given.peer = call.peer;
}

void CheckedEngine::run_collective(const Call& given) {
  ++calls_;
  WaitObserver observer(*given.context, [this](int poll) {
    if (poll == 0) failures_.report_progress(calls_);
    failures_.check_one_rank(poll);
  });
  observer.find_absent = [this] {
    failures_.report_progress(calls_);
    return failures_.absent_ranks(calls_);
  };
  Call call = given;
  call.context = &observer;
  try {
    check_signatures(call);
    execute(call);
  } catch (const CallMismatch&) {
    throw;
  } catch (const CollectiveTimeout&) {
    abandon(scratch_);
    failures_.report_progress(calls_);
    const std::vector<int> absent = failures_.absent_ranks(calls_);
    if (absent.empty()) failures_.check_all_ranks();
    // This throws the timeout again, now with the names of the absent ranks.
    given.context->keep_waiting(nanoseconds::max(), absent);
    throw;
  } catch (const std::exception& error) {
    abandon(scratch_);
    if (observer.context_threw || is_local_error(error)) throw;
    failures_.report_progress(calls_);
    poll_until(progress_report_time, [this] {
      failures_.check_all_ranks();
      return failures_.absent_ranks(calls_).empty();
    });
    throw members_.rank_error(failures_.absent_ranks(calls_),
                              text("dropped out of ", observer.describe(), ": ", error.what()));
  }
}

std::span<std::byte> CheckedEngine::scratch(std::size_t bytes) {
  if (scratch_->data == nullptr || scratch_->bytes() < bytes) {
    *scratch_ = empty(DType::u8, {static_cast<std::int64_t>(bytes)});
  }
  return {static_cast<std::byte*>(scratch_->data), bytes};
}

void CheckedEngine::internal_call(Call call, std::span<std::byte> in, std::span<std::byte> out) {
  const Piece from{in.data(), in.size()};
  const Piece to{out.data(), out.size()};
  call.in = {{&from, in.empty() ? 0U : 1U}, in.size(), call.in.shares};
  call.out = {{&to, out.empty() ? 0U : 1U}, out.size(), call.out.shares};
  network_->run(call);
}

void CheckedEngine::check_signatures(const Call& call) {
  // The words are summed as 32-bit halves, so that no sum overflows.
  const auto halves = [](CallSignature signature) {
    return std::array{signature.digest >> 32, signature.digest & UINT32_MAX,
                      signature.balance >> 32, signature.balance & UINT32_MAX};
  };
  const auto ours = halves(call.signature);
  auto sums = ours;
  const auto buffer = scratch(sizeof sums);
  std::memcpy(buffer.data(), sums.data(), buffer.size());
  internal_call({.operation = Operation::all_reduce, .dtype = DType::i64, .context = call.context},
                buffer, buffer);
  std::memcpy(sums.data(), buffer.data(), buffer.size());
  if (sums[0] == ours[0] * ranks() && sums[1] == ours[1] * ranks() &&
      (sums[2] << 32) + sums[3] == 0)
    return;

  const auto all = scratch(ranks() * description_bytes);
  const auto part = [&](int rank) {
    return all.subspan(static_cast<std::size_t>(rank) * description_bytes, description_bytes);
  };
  const auto text_of = [&](int rank) { return reinterpret_cast<char*>(part(rank).data()); };
  std::ranges::fill(all, std::byte{});
  call.context->describe().copy(text_of(members_.rank), description_bytes - 1);
  internal_call({.operation = Operation::all_gather, .context = call.context}, part(members_.rank),
                all);
  std::vector<std::string> calls;
  calls.reserve(ranks());
  for (int rank = 0; rank < members_.size(); ++rank) calls.emplace_back(text_of(rank));
  throw CallMismatch::among(members_, calls);
}

void CheckedEngine::execute(Call call) {
  // An empty call is skipped, unless it has shares, in which case other ranks may still have data.
  if (call.in.shares.empty() && call.in.bytes + call.out.bytes == 0) return;
  const bool is_reduction = call.operation <= Operation::reduce_scatter;
  if (!is_reduction || network_->reduces(call.dtype, call.reduction)) return network_->run(call);

  const bool is_wide_float = call.dtype == DType::f32 || call.dtype == DType::f64;
  if (call.reduction != Reduction::average || !is_wide_float ||
      !network_->reduces(call.dtype, Reduction::sum)) {
    return reduce_locally(call);
  }
  call.reduction = Reduction::sum;
  network_->run(call);
  std::byte* sum = call.out.data();
  simd::kernels().reduce({call.dtype, Reduction::average, sum, &sum, 1, call.out.bytes, ranks()});
}

// Does a reduction that the network engine lacks. Each rank collects one part of every input and
// reduces it, and the ranks then gather the results.
void CheckedEngine::reduce_locally(const Call& call) {
  const std::size_t element = size_of(call.dtype);
  const std::size_t part = round_up(call.in.bytes / element, ranks()) / ranks() * element;
  const auto me = static_cast<std::size_t>(members_.rank);
  std::vector<std::size_t> sent(ranks());
  for (std::size_t rank = 0; rank < ranks(); ++rank) {
    sent[rank] = std::min(part, call.in.bytes - std::min(call.in.bytes, rank * part));
  }
  const std::vector<std::size_t> received(ranks(), sent[me]);
  const auto buffer = scratch(ranks() * part);
  internal_call({.operation = Operation::all_to_all,
                 .in = {.shares = sent},
                 .out = {.shares = received},
                 .context = call.context},
                {call.in.data(), call.in.bytes}, buffer.first(ranks() * sent[me]));

  std::vector<const std::byte*> sources(ranks());
  for (std::size_t rank = 0; rank < ranks(); ++rank)
    sources[rank] = buffer.data() + (rank * sent[me]);
  const bool scatters = call.operation == Operation::reduce_scatter;
  std::byte* result = scatters ? call.out.data() : buffer.data();
  simd::kernels().reduce(
      {call.dtype, call.reduction, result, sources.data(), ranks(), sent[me], ranks()});
  if (scatters) return;

  const auto own = buffer.subspan(me * part, part);
  std::memmove(own.data(), result, sent[me]);
  internal_call({.operation = Operation::all_gather, .context = call.context}, own, buffer);
  std::copy_n(buffer.data(), call.out.bytes, call.out.data());
}

}  // namespace

std::unique_ptr<Engine> make_checked_engine(std::unique_ptr<Engine> network, PrefixStore store,
                                            Members members) {
  return std::make_unique<CheckedEngine>(std::move(network), std::move(store), std::move(members));
}

}  // namespace headrace
