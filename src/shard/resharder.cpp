#include <algorithm>
#include <array>
#include <map>
#include <mutex>
#include <numeric>
#include <unordered_set>
#include <utility>

#include "comm/group_state.h"
#include "core/fail.h"
#include "core/timeline.h"
#include "core/unobserved.h"
#include "core/wait_context.h"
#include "headrace/dist_tensor.h"
#include "memory/pages.h"
#include "shard/agreement.h"
#include "shard/plan_cache.h"
#include "shard/rounds.h"
#include "transfer/overlap.h"

namespace headrace {
namespace shard {
namespace {

// Through shared memory, what a round stages stays in the cache. Elsewhere a call costs more.
constexpr std::size_t shared_memory_round_bytes = 2 << 20;
constexpr std::size_t network_round_bytes = 16 << 20;
constexpr std::size_t device_round_bytes = 64 << 20;
constexpr std::size_t most_batches_remembered = 1024;

WaitContext copy_context() {
  return {"copy_to", "Every rank of either mesh has to make the same copies, in the same order."};
}

// The ranks of two meshes. Their groups are their own, so that no order with the program's
// collectives has to be kept.
struct Team {
  Team(const Group& group, const Mesh& ranks) : host(group, ranks) {}

  [[nodiscard]] Health& health() const { return host.whole().state().health(); }

  Circles host;  // called from the host's line alone
  std::shared_ptr<Circles> device;
  std::uint64_t calls = 0;
  std::unordered_set<std::uint64_t> agreed;  // batches that have gone through the device
};

// The tensors of a call that concern one team.
struct Batch {
  std::shared_ptr<Team> team;
  Intent intent;
  std::vector<Tensor> dst;
  std::vector<Tensor> src;

  void run(Carrier& carrier, Circles& circles, Scratch& sums, PlanCache& plans) const {
    try {
      Rounds rounds(carrier, circles, sums, intent.items.front().problem.round_bytes, dst.size());
      for (std::size_t i = 0; i < dst.size(); ++i) {
        rounds.add(*plans.plan_for(intent.items[i].problem), dst[i], src[i]);
      }
      rounds.flush();
    } catch (...) {
      circles.fail(std::current_exception());
      throw;
    }
  }
};

// The batches of a copy on the host. Its op is skipped if the task that writes a source has failed.
// The other ranks are then told at once, or they would wait until their timeout.
struct QueuedBatches {
  explicit QueuedBatches(std::vector<Batch> given) : batches(std::move(given)) {}
  QueuedBatches(const QueuedBatches&) = delete;
  QueuedBatches& operator=(const QueuedBatches&) = delete;
  ~QueuedBatches() {
    if (has_run) return;
    for (const Batch& batch : batches) {
      batch.team->host.fail(batch.team->health().give_up(
          "left out a copy_to, after a failure of the work before it"));
    }
  }

  std::vector<Batch> batches;
  bool has_run = false;
};

std::vector<int> ranks_of(const Mesh& one, const Mesh& other) {
  std::vector<int> ranks = one.ranks();
  ranks.insert(ranks.end(), other.ranks().begin(), other.ranks().end());
  std::ranges::sort(ranks);
  ranks.erase(std::ranges::unique(ranks).begin(), ranks.end());
  return ranks;
}

std::string misfit(const DistTensor& tensor, const std::string& name, int rank) {
  const Dims due = tensor.sharding.local_shape(tensor.shape, rank);
  // Frameworks give an empty piece any of several shapes.
  if (tensor.local.shape == due || (tensor.local.bytes() == 0 && elements_in(due) == 0)) return {};
  const DType dtype = tensor.local.dtype;
  return text("holds ", describe(dtype, tensor.local.shape), " of ", name, ", but ",
              tensor.sharding.describe(), " gives it ", describe(dtype, due), " of ",
              describe(dtype, tensor.shape));
}

// The one device that is not the host, if there is one. Throws if destinations overlap.
Device check_pieces(std::span<const DistTensor> dst, std::span<const DistTensor> src) {
  Device device;
  std::map<bool, std::array<std::vector<Tensor>, 2>> by_place;
  for (std::size_t side = 0; const auto tensors : {dst, src}) {
    for (const DistTensor& tensor : tensors) {
      const Tensor& piece = tensor.local;
      piece.validate();
      by_place[piece.device.is_host()][side].push_back(piece);
      if (piece.device.is_host()) continue;
      if (!device.is_host() && device != piece.device) {
        fail(Kind::invalid, "a rank cannot use both ", device.name(), " and ", piece.device.name(),
             " in one copy between ranks");
      }
      device = piece.device;
    }
    ++side;
  }
  for (const auto& [on_host, sides] : by_place) refuse_overlap(sides[0], sides[1]);
  return device;
}

}  // namespace
}  // namespace shard

using shard::Batch;
using shard::Intent;
using shard::Team;

struct Resharder::State {
  // What the ops use. They do not hold the state, whose streams they run on.
  struct Workshop {
    explicit Workshop(int rank) : plans(rank) {}

    shard::PlanCache plans;
    shard::Scratch sums;
  };

  State(int own, Form given, ReshardOptions chosen)
      : rank(own),
        form(std::move(given)),
        options(chosen),
        workshop(std::make_shared<Workshop>(own)) {}

  std::vector<Batch> sort_out(std::span<const DistTensor> dst, std::span<const DistTensor> src,
                              Device device);
  std::shared_ptr<Team> team_of(const std::vector<int>& ranks);
  [[nodiscard]] std::size_t round_bytes(const Team& team, Device device) const;

  Task start_on_host(std::vector<Batch> batches, const CallOptions& call);
  Task enter_device(Device device, const Order& order);
  Task start_on_device(const std::vector<Batch>& batches, Task entered, const CallOptions& call);
  Task agree_beside_device(const Batch& batch, shard::Timeout timeout);

  const int rank;
  const Form form;
  const ReshardOptions options;
  const std::shared_ptr<Workshop> workshop;
  const std::shared_ptr<UnobservedFailures> unobserved =
      std::make_shared<UnobservedFailures>("a copy between ranks");
  Birth birth;

  std::mutex mutex;  // held through a call
  bool is_closed = false;
  std::map<std::vector<int>, std::shared_ptr<Team>> teams;
  Line host_line;
  std::optional<Line> device_line;
  std::optional<shard::DeviceMemory> device_memory;
};

std::shared_ptr<Team> Resharder::State::team_of(const std::vector<int>& ranks) {
  auto found = teams.find(ranks);
  if (found == teams.end()) {
    found = teams.emplace(ranks, std::make_shared<Team>(form(ranks), Mesh(ranks))).first;
  }
  return found->second;
}

std::size_t Resharder::State::round_bytes(const Team& team, Device device) const {
  if (options.round_bytes > 0) return options.round_bytes;
  if (!device.is_host()) return shard::device_round_bytes;
  return team.host.whole().state().host->traits.takes_pieces ? shard::shared_memory_round_bytes
                                                             : shard::network_round_bytes;
}

std::vector<Batch> Resharder::State::sort_out(std::span<const DistTensor> dst,
                                              std::span<const DistTensor> src, Device device) {
  std::vector<shard::Problem> problems;
  problems.reserve(src.size());
  for (std::size_t i = 0; i < src.size(); ++i) {
    if (dst[i].local.dtype != src[i].local.dtype || dst[i].shape != src[i].shape) {
      fail(Kind::invalid, "destination ", i, " is ", describe(dst[i].local.dtype, dst[i].shape),
           ", but its source is ", describe(src[i].local.dtype, src[i].shape));
    }
    problems.push_back({src[i].local.dtype, src[i].shape, src[i].sharding, dst[i].sharding, 0});
    problems.back().check();
  }

  std::vector<Batch> batches;
  std::map<std::pair<std::uint64_t, std::uint64_t>, std::shared_ptr<Team>> by_meshes;
  for (std::size_t i = 0; i < src.size(); ++i) {
    const auto& [from, to] = std::tie(src[i].sharding.mesh(), dst[i].sharding.mesh());
    if (!from.position_of(rank) && !to.position_of(rank)) continue;
    std::shared_ptr<Team>& team = by_meshes[{from.digest(), to.digest()}];
    if (!team) team = team_of(shard::ranks_of(from, to));
    auto batch = std::ranges::find(batches, team, &Batch::team);
    if (batch == batches.end()) batch = batches.insert(batch, {team, {.device = device}, {}, {}});

    Intent& intent = batch->intent;
    std::string name = src[i].name.empty() ? text("tensor ", intent.items.size()) : src[i].name;
    for (const DistTensor* end : {&src[i], &dst[i]}) {
      if (intent.complaint.empty()) intent.complaint = shard::misfit(*end, name, rank);
    }
    problems[i].round_bytes = round_bytes(*team, device);
    intent.items.push_back({std::move(problems[i]), std::move(name)});
    batch->dst.push_back(dst[i].local);
    batch->src.push_back(src[i].local);
  }
  for (Batch& batch : batches) batch.intent.number = ++batch.team->calls;
  return batches;
}

// One op makes all the calls, so none of them waits for a thread to wake.
Task Resharder::State::start_on_host(std::vector<Batch> batches, const CallOptions& call) {
  Op op{.name = "reshard"};
  for (const Batch& batch : batches) {
    for (const Tensor& piece : batch.src) op.reads.push_back(piece.range());
    for (const Tensor& piece : batch.dst) {
      op.writes.push_back(piece.range());
      op.bytes += piece.bytes();
    }
  }
  op.run = [queued = std::make_shared<shard::QueuedBatches>(std::move(batches)), shared = workshop,
            timeout = call.timeout] {
    queued->has_run = true;
    const WaitContext context = shard::copy_context();
    // Other ranks wait in each team, whatever has become of the ones before.
    std::exception_ptr first;
    for (const Batch& batch : queued->batches) {
      const auto failure = attempt([&] {
        shard::agree(batch.team->host.whole(), batch.intent, timeout);
        std::ranges::for_each(batch.dst, advise_huge_pages);
        shard::HostCarrier carrier(timeout);
        batch.run(carrier, batch.team->host, shared->sums, shared->plans);
      });
      if (!first) first = failure;
    }
    if (first) std::rethrow_exception(first);
  };
  return host_line.submit(std::move(op), call.order);
}

// Waits only for a batch that is new. If the others then disagree with one that is not, its calls
// are on the device already, and can only be aborted.
Task Resharder::State::agree_beside_device(const Batch& batch, shard::Timeout timeout) {
  Team& team = *batch.team;
  const std::uint64_t digest = batch.intent.digest();
  const bool goes_ahead = batch.intent.complaint.empty() && team.agreed.contains(digest);
  const auto check = [held = batch.team, intent = batch.intent, timeout,
                      at_risk = goes_ahead ? team.device : nullptr] {
    const WaitContext context = shard::copy_context();
    const auto failure = attempt([&] { shard::agree(held->host.whole(), intent, timeout); });
    if (failure && at_risk) at_risk->fail(failure);
    if (failure) std::rethrow_exception(failure);
  };
  Task task = host_line.submit({.run = check, .name = "agree on reshard"}, {});
  if (goes_ahead) return task;

  team.health().settle(task);
  task.wait();
  if (!team.device) {
    std::vector<int> all(team.host.ranks().ranks().size());
    std::iota(all.begin(), all.end(), 0);
    team.device =
        std::make_shared<shard::Circles>(*team.host.whole().subgroup(all), team.host.ranks());
  }
  if (team.agreed.size() == shard::most_batches_remembered) team.agreed.clear();
  team.agreed.insert(digest);
  return task;
}

// The point in the stream at which a call begins. Whatever refuses the call, such as a graph
// capture, does so here, before the call counts as made.
Task Resharder::State::enter_device(Device device, const Order& order) {
  if (!device_memory) {
    device_memory.emplace(device);
    device_line.emplace(device);
  }
  if (device_memory->device != device) {
    fail(Kind::invalid, "a rank has one device for copies between ranks: this one has used ",
         device_memory->device.name(), ", so it cannot use ", device.name());
  }
  Task entered = device_line->submit({}, order);
  if (entered.unreported_failure()) entered.wait();
  return entered;
}

Task Resharder::State::start_on_device(const std::vector<Batch>& batches, Task entered,
                                       const CallOptions& call) {
  const Stream stream = device_line->stream_for(call.order);
  const timeline::Span span("queue reshard");
  shard::DeviceCarrier carrier(*device_memory, stream, call.timeout);
  carrier.tasks.push_back(std::move(entered));

  std::vector<Task> agreements;
  std::exception_ptr first;
  for (const Batch& batch : batches) {
    const auto failure = attempt([&] {
      agreements.push_back(agree_beside_device(batch, call.timeout));
      batch.run(carrier, *batch.team->device, device_memory->sums, workshop->plans);
    });
    if (!first) first = failure;
  }

  // Readers of a result follow this op, and so fail with it.
  Op end{.after = std::move(carrier.tasks)};
  for (const Batch& batch : batches) {
    for (const Tensor& piece : batch.dst) end.writes.push_back(piece.range());
  }
  end.verify = [agreements = std::move(agreements)] {
    std::ranges::for_each(agreements, &Task::wait);
  };
  Task task = device_line->submit(std::move(end), {stream});
  if (first) std::rethrow_exception(first);
  return task;
}

Resharder::Resharder(int rank, Form form, ReshardOptions options)
    : state_(new State(rank, std::move(form), options), [](State* dropped) {
        // In a forked child, its streams have no threads to end.
        if (dropped->birth.inherited()) return abandon(std::shared_ptr<State>(dropped));
        delete dropped;
      }) {}

Resharder::Resharder(const Group& group, ReshardOptions options)
    : Resharder(
          group.state().health().members.job_ranks[static_cast<std::size_t>(group.rank())],
          [group](const std::vector<int>& ranks) {
            const Mesh members(group.state().health().members.job_ranks);
            std::vector<int> within;
            for (const int rank : ranks) {
              const auto position = members.position_of(rank);
              if (!position) fail(Kind::invalid, "there is no rank ", rank, " in the group");
              within.push_back(static_cast<int>(*position));
            }
            return *group.subgroup(within);
          },
          options) {}

int Resharder::rank() const noexcept { return state_->rank; }

Task Resharder::copy(std::span<const DistTensor> dst, std::span<const DistTensor> src,
                     const CallOptions& options) const {
  State& state = *state_;
  if (state.birth.inherited()) fail(Kind::invalid, "this resharder belongs to the parent process");
  if (dst.size() != src.size()) {
    fail(Kind::invalid, "there are ", dst.size(), " destinations for ", src.size(), " sources");
  }
  if (options.timeout && options.timeout->count() < 0) {
    fail(Kind::invalid, "a timeout cannot be negative");
  }
  const Device device = shard::check_pieces(dst, src);
  refuse_foreign_stream(options.order, device);

  const WaitContext context = shard::copy_context();
  std::unique_lock lock(state.mutex);
  if (state.is_closed) fail(Kind::invalid, "this resharder is closed");
  Task entered = device.is_host() ? Task() : state.enter_device(device, options.order);
  std::vector<Batch> batches = state.sort_out(dst, src, device);
  if (batches.empty()) return {};
  const std::shared_ptr<Team> team = batches.front().team;
  Task task = device.is_host() ? state.start_on_host(std::move(batches), options)
                               : state.start_on_device(batches, std::move(entered), options);
  lock.unlock();
  if (options.blocking) {
    team->health().settle(task);
    task.wait();
  }
  using enum UnobservedFailures::Tasks;
  state.unobserved->track(task);
  state.unobserved->raise(options.blocking ? all : dropped);
  return task;
}

void Resharder::close() const {
  State& state = *state_;
  if (state.birth.inherited()) return;
  const std::scoped_lock lock(state.mutex);
  state.is_closed = true;
  const auto each_circles = [&](void (shard::Circles::*step)()) {
    for (const auto& [ranks, team] : state.teams) {
      (team->host.*step)();
      if (team->device) (*team->device.*step)();
    }
  };
  each_circles(&shard::Circles::limit_waits);
  state.host_line.last().settle();
  each_circles(&shard::Circles::close);
  if (state.device_line) state.device_line->last().settle();
  state.teams.clear();
}

}  // namespace headrace
