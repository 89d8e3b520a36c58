#include "comm/checked_engine.h"

#include <algorithm>
#include <array>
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
// When a connection breaks, the ranks that are alive have this long to say so.
constexpr std::chrono::seconds roll_call_time{1};
// A rank that has waited this long turns to the store, in time for any roll call.
constexpr nanoseconds worrying_time = std::chrono::milliseconds(500);
constexpr std::chrono::milliseconds listening_interval{50};

// Whether the cause is this rank's own, so that no other is to blame.
bool is_refusal(const std::exception& error) {
  const auto* ours = dynamic_cast<const Error*>(&error);
  return ours != nullptr && (ours->kind() == Kind::invalid || ours->kind() == Kind::memory);
}

// Stands between an engine and its caller, to learn how long it waits and who stops it.
class Listener final : public Caller {
 public:
  // In a long wait it calls `while_worried` now and then, with the number of earlier calls.
  Listener(Caller& caller, std::function<void(int)> while_worried)
      : caller_(caller), while_worried_(std::move(while_worried)) {}

  void keep_waiting(nanoseconds waited, std::span<const int> /*absent*/) override {
    stopped = true;
    // The caller's notices are due at the same times. Only they are worth asking about every rank.
    const bool needs_names = find_absent && notice_.is_due(waited);
    caller_.keep_waiting(waited, needs_names ? find_absent() : suspects);
    const auto now = std::chrono::steady_clock::now();
    if (waited >= std::min({worrying_time, timeout() / 4, wait_notice_delay() / 4}) &&
        now >= next_worry_) {
      next_worry_ = now + listening_interval;
      while_worried_(worries_++);
    }
    stopped = false;
  }
  [[nodiscard]] nanoseconds timeout() const override { return caller_.timeout(); }
  [[nodiscard]] std::string describe() const override { return caller_.describe(); }

  std::vector<int> suspects;
  std::function<std::vector<int>()> find_absent;  // in a collective
  bool stopped = false;

 private:
  Caller& caller_;
  std::function<void(int)> while_worried_;
  std::chrono::steady_clock::time_point next_worry_;
  int worries_ = 0;
  WaitNotice notice_;
};

class Supervised final : public Engine {
 public:
  Supervised(std::unique_ptr<Engine> network, Board board, Members members)
      : network_(std::move(network)),
        members_(std::move(members)),
        roll_(std::move(board), members_) {}

  [[nodiscard]] Traits traits() const noexcept override { return {network_->traits().name}; }
  [[nodiscard]] bool reduces(DType, Reduction) const noexcept override { return true; }
  void abort(const std::exception_ptr& cause) noexcept override {
    roll_.give_verdict(cause);  // first, for those whose connections are about to break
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
  void check_claims(const Call& call);
  void carry_out(Call call);
  void reduce_here(const Call& call);
  // A call of our own, within the caller's.
  void side_call(Call call, std::span<std::byte> in, std::span<std::byte> out);

  [[nodiscard]] std::size_t ranks() const noexcept { return members_.job_ranks.size(); }
  std::span<std::byte> scratch(std::size_t bytes);

  std::unique_ptr<Engine> network_;
  Members members_;
  Roll roll_;
  std::uint64_t calls_ = 0;
  // Ours, since an engine that was given up on may write to it after the call.
  std::shared_ptr<Tensor> scratch_ = std::make_shared<Tensor>();
};

void Supervised::run_message(Call& given) {
  Listener listener(*given.caller, [this](int turn) { roll_.listen(turn); });
  if (given.peer != any_rank) listener.suspects = {given.peer};
  Call call = given;
  call.caller = &listener;
  try {
    network_->run(call);
  } catch (const std::exception& error) {
    if (listener.stopped || is_refusal(error)) throw;
    roll_.listen_to_all();
    throw members_.blame(listener.suspects,
                         text("dropped out of ", listener.describe(), ": ", error.what()));
  }
  given.peer = call.peer;
}

void Supervised::run_collective(const Call& given) {
  ++calls_;
  Listener listener(*given.caller, [this](int turn) {
    if (turn == 0) roll_.report_presence(calls_);
    roll_.listen(turn);
  });
  listener.find_absent = [this] {
    roll_.report_presence(calls_);
    return roll_.absentees(calls_);
  };
  Call call = given;
  call.caller = &listener;
  try {
    check_claims(call);
    carry_out(call);
  } catch (const Disagreement&) {
    throw;
  } catch (const Overdue&) {
    abandon(scratch_);
    roll_.report_presence(calls_);
    const std::vector<int> absent = roll_.absentees(calls_);
    if (absent.empty()) roll_.listen_to_all();
    given.caller->keep_waiting(nanoseconds::max(), absent);  // the same error, with names
    throw;
  } catch (const std::exception& error) {
    abandon(scratch_);
    if (listener.stopped || is_refusal(error)) throw;
    roll_.report_presence(calls_);
    poll_until(roll_call_time, [this] {
      roll_.listen_to_all();
      return roll_.absentees(calls_).empty();
    });
    throw members_.blame(roll_.absentees(calls_),
                         text("dropped out of ", listener.describe(), ": ", error.what()));
  }
}

std::span<std::byte> Supervised::scratch(std::size_t bytes) {
  if (scratch_->data == nullptr || scratch_->bytes() < bytes) {
    *scratch_ = empty(DType::u8, {static_cast<std::int64_t>(bytes)});
  }
  return {static_cast<std::byte*>(scratch_->data), bytes};
}

void Supervised::side_call(Call call, std::span<std::byte> in, std::span<std::byte> out) {
  const Piece from{in.data(), in.size()};
  const Piece to{out.data(), out.size()};
  call.in = {{&from, in.empty() ? 0U : 1U}, in.size(), call.in.shares};
  call.out = {{&to, out.empty() ? 0U : 1U}, out.size(), call.out.shares};
  network_->run(call);
}

void Supervised::check_claims(const Call& call) {
  // In halves, so that no sum overflows.
  const auto halves = [](Claim claim) {
    return std::array{claim.digest >> 32, claim.digest & UINT32_MAX, claim.balance >> 32,
                      claim.balance & UINT32_MAX};
  };
  const auto ours = halves(call.claim);
  auto sums = ours;
  const auto room = scratch(sizeof sums);
  std::memcpy(room.data(), sums.data(), room.size());
  side_call({.operation = Operation::all_reduce, .dtype = DType::i64, .caller = call.caller}, room,
            room);
  std::memcpy(sums.data(), room.data(), room.size());
  if (sums[0] == ours[0] * ranks() && sums[1] == ours[1] * ranks() &&
      (sums[2] << 32) + sums[3] == 0)
    return;

  const auto all = scratch(ranks() * description_bytes);
  const auto part = [&](int rank) {
    return all.subspan(static_cast<std::size_t>(rank) * description_bytes, description_bytes);
  };
  const auto letters = [&](int rank) { return reinterpret_cast<char*>(part(rank).data()); };
  std::ranges::fill(all, std::byte{});
  call.caller->describe().copy(letters(members_.rank), description_bytes - 1);
  side_call({.operation = Operation::all_gather, .caller = call.caller}, part(members_.rank), all);
  std::vector<std::string> calls;
  calls.reserve(ranks());
  for (int rank = 0; rank < members_.size(); ++rank) calls.emplace_back(letters(rank));
  throw Disagreement::among(members_, calls);
}

void Supervised::carry_out(Call call) {
  // With shares, this rank's being empty says nothing of the others.
  if (call.in.shares.empty() && call.in.bytes + call.out.bytes == 0) return;
  const bool is_reduction = call.operation <= Operation::reduce_scatter;
  if (!is_reduction || network_->reduces(call.dtype, call.reduction)) return network_->run(call);

  const bool is_wide_float = call.dtype == DType::f32 || call.dtype == DType::f64;
  if (call.reduction != Reduction::average || !is_wide_float ||
      !network_->reduces(call.dtype, Reduction::sum)) {
    return reduce_here(call);
  }
  call.reduction = Reduction::sum;
  network_->run(call);
  std::byte* sum = call.out.data();
  simd::kernels().reduce({call.dtype, Reduction::average, sum, &sum, 1, call.out.bytes, ranks()});
}

// Each rank collects one part from all, and reduces it; then they pass the parts round.
void Supervised::reduce_here(const Call& call) {
  const std::size_t element = size_of(call.dtype);
  const std::size_t part = round_up(call.in.bytes / element, ranks()) / ranks() * element;
  const auto me = static_cast<std::size_t>(members_.rank);
  std::vector<std::size_t> sent(ranks());
  for (std::size_t rank = 0; rank < ranks(); ++rank) {
    sent[rank] = std::min(part, call.in.bytes - std::min(call.in.bytes, rank * part));
  }
  const std::vector<std::size_t> received(ranks(), sent[me]);
  const auto room = scratch(ranks() * part);
  side_call({.operation = Operation::all_to_all,
             .in = {.shares = sent},
             .out = {.shares = received},
             .caller = call.caller},
            {call.in.data(), call.in.bytes}, room.first(ranks() * sent[me]));

  std::vector<const std::byte*> sources(ranks());
  for (std::size_t rank = 0; rank < ranks(); ++rank)
    sources[rank] = room.data() + (rank * sent[me]);
  const bool scatters = call.operation == Operation::reduce_scatter;
  std::byte* result = scatters ? call.out.data() : room.data();
  simd::kernels().reduce(
      {call.dtype, call.reduction, result, sources.data(), ranks(), sent[me], ranks()});
  if (scatters) return;

  const auto own = room.subspan(me * part, part);
  std::memmove(own.data(), result, sent[me]);
  side_call({.operation = Operation::all_gather, .caller = call.caller}, own, room);
  std::copy_n(room.data(), call.out.bytes, call.out.data());
}

}  // namespace

std::unique_ptr<Engine> supervise(std::unique_ptr<Engine> network, Board board, Members members) {
  return std::make_unique<Supervised>(std::move(network), std::move(board), std::move(members));
}

}  // namespace headrace
