#include <algorithm>
#include <array>
#include <map>
#include <mutex>
#include <numeric>
#include <unordered_set>
#include <utility>

#include "base/errors.h"
#include "base/wait_context.h"
#include "comm/group_state.h"
#include "headrace/dist_tensor.h"
#include "memory/pages.h"
#include "runtime/unobserved.h"
#include "shard/consistency_check.h"
#include "shard/plan_cache.h"
#include "shard/reshard_executor.h"
#include "trace/timeline.h"
#include "transfer/overlap.h"

namespace headrace {
namespace shard {
namespace {

// Rounds through shared memory are small, so that the staged data stays in the cache. Other
// transports use larger rounds, since each call costs more.
constexpr std::size_t shared_memory_round_bytes = 2 << 20;
constexpr std::size_t network_round_bytes = 16 << 20;
constexpr std::size_t device_round_bytes = 64 << 20;
constexpr std::size_t max_checked_requests = 1024;

WaitContext copy_context() {
  return {"copy_to", "Every rank of either mesh has to make the same copies, in the same order."};
}

// The groups of all ranks in a pair of meshes. They are separate from the user's groups, so a
// reshard need not be ordered with the user's collectives.
struct MeshGroups {
  MeshGroups(const Group& group, const Mesh& ranks) : host(group, ranks) {}

  [[nodiscard]] GroupStatus& status() const { return host.whole().state().status(); }

  // Only ops on the host queue may make calls on these.
  SubgroupCache host;
  std::shared_ptr<SubgroupCache> device;
  std::uint64_t calls = 0;
  // These are the digests of the requests that have passed the check and run on the device.
  std::unordered_set<std::uint64_t> checked;
};

// The tensors of one call that move among the same set of ranks.
struct ReshardRequest {
  std::shared_ptr<MeshGroups> groups;
  ReshardSignature signature;
  std::vector<Tensor> dst;
  std::vector<Tensor> src;

  void run(Transport& transport, SubgroupCache& subgroups, Scratch& sums, PlanCache& plans) const {
    try {
      ReshardExecutor executor(transport, subgroups, sums, signature.items.front().spec.round_bytes,
                               dst.size());
      for (std::size_t i = 0; i < dst.size(); ++i) {
        executor.add(*plans.plan_for(signature.items[i].spec), dst[i], src[i]);
      }
      executor.flush();
    } catch (...) {
      subgroups.fail(std::current_exception());
      throw;
    }
  }
};

// Holds the requests of a host copy until its op runs. The op is skipped if a task that writes a
// source has failed. The destructor then tells the other ranks, which would otherwise wait until
// their timeout.
struct QueuedRequests {
  explicit QueuedRequests(std::vector<ReshardRequest> given) : requests(std::move(given)) {}
  QueuedRequests(const QueuedRequests&) = delete;
  QueuedRequests& operator=(const QueuedRequests&) = delete;
  ~QueuedRequests() {
    if (has_run) return;
    for (const ReshardRequest& request : requests) {
      request.groups->host.fail(request.groups->status().fail_this_rank(
          "left out a copy_to, after a failure of the work before it"));
    }
  }

  std::vector<ReshardRequest> requests;
  bool has_run = false;
};

std::vector<int> ranks_of(const Mesh& one, const Mesh& other) {
  std::vector<int> ranks = one.ranks();
  ranks.insert(ranks.end(), other.ranks().begin(), other.ranks().end());
  std::ranges::sort(ranks);
  ranks.erase(std::ranges::unique(ranks).begin(), ranks.end());
  return ranks;
}

// Describes how a rank's piece differs from the shape that its sharding gives it. The text is empty
// if it does not.
std::string shape_mismatch(const DistTensor& tensor, const std::string& name, int rank) {
  const Dims expected = tensor.sharding.local_shape(tensor.shape, rank);
  // Any empty shape matches an empty piece, since frameworks shape those in several ways.
  if (tensor.local.shape == expected || (tensor.local.bytes() == 0 && elements_in(expected) == 0))
    return {};
  const DType dtype = tensor.local.dtype;
  return text("holds ", describe(dtype, tensor.local.shape), " of ", name, ", but ",
              tensor.sharding.describe(), " gives it ", describe(dtype, expected), " of ",
              describe(dtype, tensor.shape));
}

// Validates the pieces, and returns the device that they use, or the host if they use none. It
// throws if destinations overlap.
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
             " in one copy between ranks; move its pieces to one device first");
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

using shard::MeshGroups;
using shard::ReshardRequest;
using shard::ReshardSignature;

struct Resharder::State {
  // The part of the state that ops use. Ops must not hold the State itself, since it owns the
  // streams that they run on.
  struct Workspace {
    explicit Workspace(int rank) : plans(rank) {}

    shard::PlanCache plans;
    shard::Scratch sums;
  };

  State(int own, Form given, ReshardOptions chosen)
      : rank(own),
        form(std::move(given)),
        options(chosen),
        workspace(std::make_shared<Workspace>(own)) {}

  std::vector<ReshardRequest> make_requests(std::span<const DistTensor> dst,
                                            std::span<const DistTensor> src, Device device);
  std::shared_ptr<MeshGroups> groups_for(const std::vector<int>& ranks);
  [[nodiscard]] std::size_t round_bytes(const MeshGroups& groups, Device device) const;

  Task start_on_host(std::vector<ReshardRequest> requests, const CallOptions& call);
  Task enter_device(Device device, const Order& order);
  Task start_on_device(const std::vector<ReshardRequest>& requests, Task entered,
                       const CallOptions& call);
  Task check_device_request(const ReshardRequest& request, shard::Timeout timeout);

  const int rank;
  const Form form;
  const ReshardOptions options;
  const std::shared_ptr<Workspace> workspace;
  const std::shared_ptr<UnobservedFailures> unobserved =
      std::make_shared<UnobservedFailures>("a copy between ranks");
  OwnerProcess owner_process;

  // Each call holds this mutex until it has queued its work.
  std::mutex mutex;
  bool is_closed = false;
  std::map<std::vector<int>, std::shared_ptr<MeshGroups>> mesh_groups;
  CallQueue host_queue;
  std::optional<CallQueue> device_queue;
  std::optional<shard::DeviceMemory> device_memory;
};

std::shared_ptr<MeshGroups> Resharder::State::groups_for(const std::vector<int>& ranks) {
  auto found = mesh_groups.find(ranks);
  if (found == mesh_groups.end()) {
    found =
        mesh_groups.emplace(ranks, std::make_shared<MeshGroups>(form(ranks), Mesh(ranks))).first;
  }
  return found->second;
}

std::size_t Resharder::State::round_bytes(const MeshGroups& groups, Device device) const {
  if (options.round_bytes > 0) return options.round_bytes;
  if (!device.is_host()) return shard::device_round_bytes;
  return groups.host.whole().state().host->traits.takes_pieces ? shard::shared_memory_round_bytes
                                                               : shard::network_round_bytes;
}

std::vector<ReshardRequest> Resharder::State::make_requests(std::span<const DistTensor> dst,
                                                            std::span<const DistTensor> src,
                                                            Device device) {
  std::vector<shard::ReshardSpec> specs;
  specs.reserve(src.size());
  for (std::size_t i = 0; i < src.size(); ++i) {
    if (dst[i].local.dtype != src[i].local.dtype || dst[i].shape != src[i].shape) {
      fail(Kind::invalid, "destination ", i, " is ", describe(dst[i].local.dtype, dst[i].shape),
           ", but its source is ", describe(src[i].local.dtype, src[i].shape));
    }
    specs.push_back({src[i].local.dtype, src[i].shape, src[i].sharding, dst[i].sharding, 0});
    specs.back().check();
  }

  std::vector<ReshardRequest> requests;
  std::map<std::pair<std::uint64_t, std::uint64_t>, std::shared_ptr<MeshGroups>> by_meshes;
  for (std::size_t i = 0; i < src.size(); ++i) {
    const auto& [from, to] = std::tie(src[i].sharding.mesh(), dst[i].sharding.mesh());
    if (!from.position_of(rank) && !to.position_of(rank)) continue;
    std::shared_ptr<MeshGroups>& groups = by_meshes[{from.digest(), to.digest()}];
    if (!groups) groups = groups_for(shard::ranks_of(from, to));
    auto request = std::ranges::find(requests, groups, &ReshardRequest::groups);
    if (request == requests.end())
      request = requests.insert(request, {groups, {.device = device}, {}, {}});

    ReshardSignature& signature = request->signature;
    std::string name = src[i].name.empty() ? text("tensor ", signature.items.size()) : src[i].name;
    for (const DistTensor* end : {&src[i], &dst[i]}) {
      if (signature.error.empty()) signature.error = shard::shape_mismatch(*end, name, rank);
    }
    specs[i].round_bytes = round_bytes(*groups, device);
    signature.items.push_back({std::move(specs[i]), std::move(name)});
    request->dst.push_back(dst[i].local);
    request->src.push_back(src[i].local);
  }
  for (ReshardRequest& request : requests) request.signature.number = ++request.groups->calls;
  return requests;
}

// A single op makes all of the collectives, so none of them waits for a thread to wake.
Task Resharder::State::start_on_host(std::vector<ReshardRequest> requests,
                                     const CallOptions& call) {
  Op op{.name = "reshard"};
  for (const ReshardRequest& request : requests) {
    for (const Tensor& piece : request.src) op.reads.push_back(piece.range());
    for (const Tensor& piece : request.dst) {
      op.writes.push_back(piece.range());
      op.bytes += piece.bytes();
    }
  }
  op.run = [queued = std::make_shared<shard::QueuedRequests>(std::move(requests)),
            shared = workspace, timeout = call.timeout] {
    queued->has_run = true;
    const WaitContext context = shard::copy_context();
    // Every request runs even if an earlier one has failed, since other ranks are waiting in its
    // group.
    std::exception_ptr first;
    for (const ReshardRequest& request : queued->requests) {
      const auto failure = attempt([&] {
        shard::check_consistency(request.groups->host.whole(), request.signature, timeout);
        std::ranges::for_each(request.dst, advise_huge_pages);
        shard::HostTransport transport(timeout);
        request.run(transport, request.groups->host, shared->sums, shared->plans);
      });
      if (!first) first = failure;
    }
    if (first) std::rethrow_exception(first);
  };
  return host_queue.submit(std::move(op), call.order);
}

// Starts the consistency check for a request on a device, and waits for it only if the request is
// new. If the check of a known request fails, its collectives are already on the device, and can
// only be aborted.
Task Resharder::State::check_device_request(const ReshardRequest& request, shard::Timeout timeout) {
  MeshGroups& groups = *request.groups;
  const std::uint64_t digest = request.signature.digest();
  const bool goes_ahead = request.signature.error.empty() && groups.checked.contains(digest);
  const auto check = [held = request.groups, signature = request.signature, timeout,
                      at_risk = goes_ahead ? groups.device : nullptr] {
    const WaitContext context = shard::copy_context();
    const auto failure =
        attempt([&] { shard::check_consistency(held->host.whole(), signature, timeout); });
    if (failure && at_risk) at_risk->fail(failure);
    if (failure) std::rethrow_exception(failure);
  };
  Task task = host_queue.submit({.run = check, .name = "agree on reshard"}, {});
  if (goes_ahead) return task;

  groups.status().settle(task);
  task.wait();
  if (!groups.device) {
    std::vector<int> all(groups.host.ranks().ranks().size());
    std::iota(all.begin(), all.end(), 0);
    groups.device = std::make_shared<shard::SubgroupCache>(*groups.host.whole().subgroup(all),
                                                           groups.host.ranks());
  }
  if (groups.checked.size() == shard::max_checked_requests) groups.checked.clear();
  groups.checked.insert(digest);
  return task;
}

// Marks the point in the stream at which a call begins. Anything that refuses the call, such as a
// graph capture, does so here, before the call is counted.
Task Resharder::State::enter_device(Device device, const Order& order) {
  if (!device_memory) {
    device_memory.emplace(device);
    device_queue.emplace(device);
  }
  if (device_memory->device != device) {
    fail(Kind::invalid, "a rank has one device for copies between ranks: this one has used ",
         device_memory->device.name(), ", so it cannot use ", device.name());
  }
  Task entered = device_queue->submit({}, order);
  if (entered.unreported_failure()) entered.wait();
  return entered;
}

Task Resharder::State::start_on_device(const std::vector<ReshardRequest>& requests, Task entered,
                                       const CallOptions& call) {
  const Stream stream = device_queue->stream_for(call.order);
  const timeline::Span span("queue reshard");
  shard::DeviceTransport transport(*device_memory, stream, call.timeout);
  transport.tasks.push_back(std::move(entered));

  std::vector<Task> checks;
  std::exception_ptr first;
  for (const ReshardRequest& request : requests) {
    const auto failure = attempt([&] {
      checks.push_back(check_device_request(request, call.timeout));
      request.run(transport, *request.groups->device, device_memory->sums, workspace->plans);
    });
    if (!first) first = failure;
  }

  // Readers of a result depend on this op, so they fail if it does.
  Op end{.after = std::move(transport.tasks)};
  for (const ReshardRequest& request : requests) {
    for (const Tensor& piece : request.dst) end.writes.push_back(piece.range());
  }
  end.verify = [checks = std::move(checks)] { std::ranges::for_each(checks, &Task::wait); };
  Task task = device_queue->submit(std::move(end), {stream});
  if (first) std::rethrow_exception(first);
  return task;
}

Resharder::Resharder(int rank, Form form, ReshardOptions options)
    : state_(new State(rank, std::move(form), options), [](State* dropped) {
        // A forked child leaks the state, since the threads of its streams do not exist there.
        if (dropped->owner_process.inherited()) return abandon(std::shared_ptr<State>(dropped));
        delete dropped;
      }) {}

Resharder::Resharder(const Group& group, ReshardOptions options)
    : Resharder(
          group.state().status().members.job_ranks[static_cast<std::size_t>(group.rank())],
          [group](const std::vector<int>& ranks) {
            const Mesh members(group.state().status().members.job_ranks);
            std::vector<int> within;
            for (const int rank : ranks) {
              const auto position = members.position_of(rank);
              if (!position)
                fail(Kind::invalid, "there is no rank ", rank, " in the group, whose ranks are ",
                     members.describe(),
                     "; make the resharder from a group that has every rank of both meshes");
              within.push_back(static_cast<int>(*position));
            }
            return *group.subgroup(within);
          },
          options) {}

int Resharder::rank() const noexcept { return state_->rank; }

Task Resharder::copy(std::span<const DistTensor> dst, std::span<const DistTensor> src,
                     const CallOptions& options) const {
  State& state = *state_;
  if (state.owner_process.inherited())
    fail(Kind::invalid, "this resharder belongs to the parent process; make a new one");
  if (dst.size() != src.size()) {
    fail(Kind::invalid, "there are ", dst.size(), " destinations for ", src.size(),
         " sources; give one destination for each source");
  }
  if (options.timeout && options.timeout->count() < 0) {
    fail(Kind::invalid, "a timeout cannot be negative, but it is ", options.timeout->count(),
         " ns");
  }
  const Device device = shard::check_pieces(dst, src);
  refuse_foreign_stream(options.order, device);

  const WaitContext context = shard::copy_context();
  std::unique_lock lock(state.mutex);
  if (state.is_closed) fail(Kind::invalid, "this resharder is closed; make a new one");
  Task entered = device.is_host() ? Task() : state.enter_device(device, options.order);
  std::vector<ReshardRequest> requests = state.make_requests(dst, src, device);
  if (requests.empty()) return {};
  const std::shared_ptr<MeshGroups> groups = requests.front().groups;
  Task task = device.is_host() ? state.start_on_host(std::move(requests), options)
                               : state.start_on_device(requests, std::move(entered), options);
  lock.unlock();
  if (options.blocking) {
    groups->status().settle(task);
    task.wait();
  }
  using enum UnobservedFailures::Tasks;
  state.unobserved->track(task);
  state.unobserved->raise(options.blocking ? all : dropped);
  return task;
}

void Resharder::close() const {
  State& state = *state_;
  if (state.owner_process.inherited()) return;
  const std::scoped_lock lock(state.mutex);
  state.is_closed = true;
  const auto each_cache = [&](void (shard::SubgroupCache::*step)()) {
    for (const auto& [ranks, groups] : state.mesh_groups) {
      (groups->host.*step)();
      if (groups->device) (*groups->device.*step)();
    }
  };
  each_cache(&shard::SubgroupCache::limit_waits);
  state.host_queue.last().settle();
  each_cache(&shard::SubgroupCache::close);
  if (state.device_queue) state.device_queue->last().settle();
  state.mesh_groups.clear();
}

}  // namespace headrace
