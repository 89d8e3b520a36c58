#include "checkpoint/coordinator/coordinator.h"

#include <algorithm>
#include <future>
#include <thread>
#include <utility>

#include "base/errors.h"
#include "base/process.h"
#include "base/wait_context.h"
#include "checkpoint/coordinator/serialization.h"
#include "simd/kernels.h"

namespace headrace {
namespace {

// The ranks' words are or-ed together. A call's digest goes beside its complement, so the two have
// a bit in common only if the calls differ.
constexpr int digest_bits = 31;
constexpr std::uint64_t digest_mask = (std::uint64_t{1} << digest_bits) - 1;
constexpr std::uint64_t failed_bit = std::uint64_t{1} << 62;
constexpr std::uint64_t yes_bit = std::uint64_t{1} << 63;

// A rank that is at slow work tells the others so at least this often.
constexpr Peers::Timeout longest_silence = std::chrono::seconds(5);

// The notice of a long wait adds the first text in a call by the program, and the second in the
// background.
constexpr std::string_view absent_from_call =
    "Every rank has to make this call, unless the checkpointer is made with distributed=False.";
constexpr std::string_view slow_in_background =
    "The save goes on in the background, and is committed once every rank has written its part.";

struct RankStatus {
  std::string call{};
  bool failed = false;
  Kind kind = Kind::ranks;
  std::string message{};
  std::vector<int> ranks{};

  static auto fields(auto& self) {
    return std::tie(self.call, self.failed, self.kind, self.message, self.ranks);
  }
};

RankStatus status_of(int rank, const std::string& call, const std::exception_ptr& failure) {
  try {
    if (failure) std::rethrow_exception(failure);
    return {call};
  } catch (const RankError& error) {
    return {call, true, Kind::ranks, error.what(), error.ranks()};
  } catch (const std::exception& error) {
    const auto* ours = dynamic_cast<const Error*>(&error);
    const bool is_damage = ours != nullptr && ours->kind() == Kind::damaged;
    return {call,
            true,
            is_damage ? Kind::damaged : Kind::ranks,
            text("rank ", rank, is_damage ? " found that " : " failed: ", error.what()),
            {rank}};
  }
}

// Returns the failure that every rank is to throw. Its `call` is empty if the calls differ.
RankStatus combine_statuses(const std::vector<std::string>& messages, const std::string& advice) {
  std::vector<RankStatus> all;
  all.reserve(messages.size());
  for (const std::string& message : messages) all.push_back(wire::decode<RankStatus>(message));
  const auto different = std::ranges::find_if(
      all, [&](const RankStatus& each) { return each.call != all.front().call; });
  if (different != all.end()) {
    const auto rank = static_cast<int>(different - all.begin());
    return {.message = text("the ranks disagree: rank 0 called ", all.front().call, ", but rank ",
                            rank, " called ", different->call, advice),
            .ranks = {rank}};
  }
  return std::ranges::max(all, {}, [](const RankStatus& each) {
    return std::pair(each.failed, each.kind != Kind::damaged);
  });
}

}  // namespace

template <typename Exchange>
auto Coordinator::with_context(const std::string& call, const Exchange& exchange) {
  const WaitContext context(call, advice_.empty() ? slow_in_background : absent_from_call);
  try {
    return exchange();
  } catch (const RankError& error) {
    throw RankError(text("in ", call, ", ", error.what(), advice_), error.ranks());
  }
}

bool Coordinator::check_all(const std::string& call, const std::exception_ptr& failure, bool yes) {
  if (!peers_) {
    if (failure) std::rethrow_exception(failure);
    return yes;
  }
  const std::uint64_t digest = simd::kernels().checksum(call.data(), call.size());
  const std::uint64_t own = (digest & digest_mask) | ((~digest & digest_mask) << digest_bits) |
                            (failure ? failed_bit : 0) | (yes ? yes_bit : 0);
  std::uint64_t all = 0;
  try {
    all = with_context(call, [&] { return peers_->any(own, timeout_); });
  } catch (const RankError&) {
    if (failure) std::rethrow_exception(failure);  // This rank's own failure came first.
    throw;
  }
  if ((all & failed_bit) != 0 || (all & (all >> digest_bits) & digest_mask) != 0)
    raise(call, failure);
  return (all & yes_bit) != 0;
}

void Coordinator::run_all(const std::string& call, const std::function<void()>& work) {
  if (!peers_ || !allows_slow_work_) return void(check_all(call, attempt(work)));
  const Peers::Timeout interval = std::min(timeout_ / 4, longest_silence);
  std::promise<void> ended;
  std::exception_ptr lost_rank;
  std::thread heartbeat = start_thread("rank heartbeat", [&, end = ended.get_future().share()] {
    lost_rank = attempt([&] {
      while (check_all(call, {}, end.wait_for(interval) != std::future_status::ready)) {
      }
    });
  });
  const auto failure = attempt(work);
  ended.set_value();
  heartbeat.join();
  if (lost_rank) std::rethrow_exception(failure ? failure : lost_rank);
  check_all(call, failure);
}

void Coordinator::raise(const std::string& call, const std::exception_ptr& failure) {
  const RankStatus own = status_of(rank(), call, failure);
  const auto combined = wire::decode<RankStatus>(with_context(call, [&] {
    std::vector<std::string> messages = peers_->gather(wire::encode(own), timeout_);
    if (rank() == 0)
      messages.assign(messages.size(), wire::encode(combine_statuses(messages, advice_)));
    return peers_->scatter(messages, timeout_);
  }));
  if (failure && (own.kind != Kind::damaged || combined.kind == Kind::damaged))
    std::rethrow_exception(failure);
  if (combined.kind == Kind::damaged) throw Error(Kind::damaged, combined.message);
  throw RankError(combined.message, combined.ranks);
}

std::string Coordinator::gather_scatter(const std::string& call,
                                        const std::function<std::string()>& request,
                                        const Decide& decide) {
  if (!peers_) return std::move(decide({request()}).front());
  std::string own;
  run_all(call, [&] { own = request(); });
  std::vector<std::string> messages =
      with_context(call, [&] { return peers_->gather(own, timeout_); });
  run_all(call, [&] {
    if (rank() == 0) messages = decide(std::move(messages));
  });
  return with_context(call, [&] { return peers_->scatter(messages, timeout_); });
}

void Coordinator::send_receive(const std::string& call, const Tensor& sent, int to,
                               const Tensor& received, int from) {
  with_context(call, [&] { peers_->send_receive(sent, to, received, from, timeout_); });
}

}  // namespace headrace
