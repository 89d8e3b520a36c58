#include "headrace/group.h"

#include <algorithm>
#include <map>
#include <numeric>
#include <set>
#include <utility>

#include "base/errors.h"
#include "base/rank_owner.h"
#include "comm/group_state.h"
#include "simd/kernels.h"
#include "transfer/overlap.h"

namespace headrace {
namespace {

// The host channel uses two engine tags for each tag, and those must fit in an int.
constexpr int highest_tag = (1 << 30) - 2;

std::size_t ranks_in(const Group& group) { return static_cast<std::size_t>(group.size()); }

void check_rank(int rank, int size) {
  if (rank >= 0 && rank < size) return;
  fail(Kind::invalid, "there is no rank ", rank, " in a group of ", size, "; ranks count from 0");
}

void check_message(const Group& group, int peer, int tag) {
  if (peer == group.rank())
    fail(Kind::invalid, "rank ", peer, " cannot send to itself; name another rank");
  if (tag < 0 || tag > highest_tag)
    fail(Kind::invalid, "a tag must be from 0 to ", highest_tag, ", not ", tag);
}

// Starts an in-place collective, as one call for each dtype. `reads` and `writes` say what this
// rank does with the tensors.
Task in_place(const Group& group, Request request, Tensors tensors, bool reads, bool writes,
              const CallOptions& options) {
  const auto over = [&](std::span<const Tensor> batch) -> const Request& {
    if (reads) request.in = batch;
    if (writes) request.out = batch;
    return request;
  };
  const auto differs = [&](const Tensor& each) { return each.dtype != tensors.front().dtype; };
  if (std::ranges::none_of(tensors, differs)) return group.state().call(over(tensors), options);

  std::map<DType, std::vector<Tensor>> batches;
  for (const Tensor& tensor : tensors) {
    check_same_device(name_of(request.operation), tensors.front().device, tensor.device);
    batches[tensor.dtype].push_back(tensor);
  }
  if (writes) refuse_overlap(tensors, {});
  for (const auto& [dtype, batch] : batches) over(batch).validate();
  std::vector<Task> tasks;
  tasks.reserve(batches.size());
  for (const auto& [dtype, batch] : batches)
    tasks.push_back(group.state().start(over(batch), options));
  return group.state().finish_call(
      options.blocking ? Task() : group.state().join(std::move(tasks), options.order), options);
}

// Checks `given`, the side that has a part for each rank, and returns its tensors in rank order.
// `parts` is the other side.
std::vector<Tensor> by_rank(const Group& group, Operation operation, Tensors given, Tensors parts) {
  const std::size_t ranks = ranks_in(group);
  const bool wholes = given.size() == parts.size();
  if (!wholes && given.size() != ranks * parts.size()) {
    fail(Kind::invalid, name_of(operation), " among ", ranks, " ranks needs ", ranks * parts.size(),
         " tensors for the ranks' parts, or ", parts.size(),
         " that each hold all parts, but was given ", given.size());
  }
  for (std::size_t i = 0; i < given.size(); ++i) {
    const Tensor& part = parts[i % parts.size()];
    given[i].validate();
    part.validate();
    if (given[i].dtype != part.dtype || given[i].bytes() != part.bytes() * (wholes ? ranks : 1)) {
      fail(Kind::invalid, "in ", name_of(operation), ", ", describe(given[i].dtype, given[i].shape),
           " does not hold ", wholes ? text(ranks, " of ") : "", describe(part.dtype, part.shape));
    }
  }
  if (!wholes || given.size() == 1 || ranks == 1) return {given.begin(), given.end()};

  std::vector<Tensor> cut;
  for (std::size_t rank = 0; rank < ranks; ++rank) {
    for (std::size_t i = 0; i < given.size(); ++i) {
      const Tensor& whole = given[i];
      if (!whole.is_row_major())
        fail(Kind::invalid, "in ", name_of(operation), " of several tensors, tensor ", i,
             " holds all ranks' parts, so it must be row-major; pass a contiguous copy");
      cut.push_back(Tensor::over(static_cast<std::byte*>(whole.data) + (rank * parts[i].bytes()),
                                 whole.dtype, parts[i].shape, whole.device, whole.owner));
    }
  }
  return cut;
}

// Returns the bytes for each rank, given either a tensor for each rank or one tensor to cut evenly.
std::vector<std::size_t> shares_of(const Group& group, Operation operation, Tensors tensors) {
  const std::size_t ranks = ranks_in(group);
  for (const Tensor& tensor : tensors) tensor.validate();
  std::vector<std::size_t> shares(ranks);
  if (tensors.size() == ranks) {
    std::ranges::transform(tensors, shares.begin(), &Tensor::bytes);
  } else if (tensors.size() != 1) {
    fail(Kind::invalid, name_of(operation), " needs a tensor for each of ", ranks,
         " ranks, or one tensor to cut evenly, but was given ", tensors.size());
  } else if (const Tensor& whole = tensors.front();
             whole.bytes() % (ranks * size_of(whole.dtype)) == 0) {
    std::ranges::fill(shares, whole.bytes() / ranks);
  } else {
    fail(Kind::invalid, describe(whole.dtype, whole.shape), " cannot be cut evenly among ", ranks,
         " ranks; pass a tensor for each rank");
  }
  return shares;
}

std::vector<std::size_t> share_with_root(const Group& group, const Tensor& tensor, int root) {
  check_rank(root, group.size());
  tensor.validate();
  std::vector<std::size_t> shares(ranks_in(group));
  shares[static_cast<std::size_t>(root)] = tensor.bytes();
  return shares;
}

std::vector<std::size_t> shares_on_root(const Group& group, Operation operation, Tensors tensors,
                                        int root) {
  if (group.rank() == root) return shares_of(group, operation, tensors);
  if (!tensors.empty())
    fail(Kind::invalid, "only the root of ", name_of(operation), ", rank ", root,
         ", passes tensors for all ranks; pass none on rank ", group.rank());
  return std::vector<std::size_t>(ranks_in(group));
}

Task exchange(const Group& group, Request request, const std::vector<std::size_t>& in_shares,
              const std::vector<std::size_t>& out_shares, const CallOptions& options) {
  request.in_shares = in_shares;
  request.out_shares = out_shares;
  return group.state().call(request, options);
}

}  // namespace

Group::Group(std::shared_ptr<Rendezvous> rendezvous, int rank, int size, GroupOptions options) {
  check_rank(rank, size);
  if (options.timeout.count() <= 0)
    fail(Kind::invalid, "a group's timeout must be positive, not ", in_seconds(options.timeout));
  std::vector<int> ranks(static_cast<std::size_t>(size));
  std::iota(ranks.begin(), ranks.end(), 0);
  if (options.job_ranks.empty()) options.job_ranks = ranks;
  if (options.job_ranks.size() != ranks.size())
    fail(Kind::invalid, "job_ranks must have ", size, " numbers, not ", options.job_ranks.size());
  claim_rank();
  state_ =
      State::form({std::move(rendezvous), std::move(ranks), "headrace/"}, rank, std::move(options));
}

std::optional<Group> Group::subgroup(std::span<const int> ranks) const {
  const GroupStatus& status = state_->status();
  PrefixStore store{state_->store.rendezvous, {}, {}};
  for (const int each : ranks) {
    check_rank(each, size());
    store.ranks.push_back(state_->store.ranks[static_cast<std::size_t>(each)]);
  }
  if (std::set(ranks.begin(), ranks.end()).size() != ranks.size())
    fail(Kind::invalid, "the ranks of a subgroup must be distinct, but one is listed twice");
  const auto own = std::ranges::find(ranks, rank());
  if (own == ranks.end()) return std::nullopt;

  store.prefix =
      text(state_->store.prefix, simd::kernels().checksum(ranks.data(), ranks.size_bytes()), "/");
  GroupOptions options = status.options;
  options.job_ranks = status.members.in_job(ranks);
  return Group(
      State::form(std::move(store), static_cast<int>(own - ranks.begin()), std::move(options)));
}

int Group::rank() const noexcept { return state_->status().members.rank; }

int Group::size() const noexcept { return state_->status().members.size(); }

std::string_view Group::engine() const noexcept { return state_->host->traits.name; }

Task Group::all_reduce(Tensors tensors, Reduction reduction, const CallOptions& options) const {
  return in_place(*this, {.operation = Operation::all_reduce, .reduction = reduction}, tensors,
                  true, true, options);
}

Task Group::reduce(Tensors tensors, int root, Reduction reduction,
                   const CallOptions& options) const {
  check_rank(root, size());
  return in_place(*this, {.operation = Operation::reduce, .reduction = reduction, .peer = root},
                  tensors, true, rank() == root, options);
}

Task Group::broadcast(Tensors tensors, int root, const CallOptions& options) const {
  check_rank(root, size());
  return in_place(*this, {.operation = Operation::broadcast, .peer = root}, tensors, rank() == root,
                  rank() != root, options);
}

Task Group::all_gather(Tensors outs, Tensors ins, const CallOptions& options) const {
  const auto differs = [&](const Tensor& each) { return each.bytes() != outs.front().bytes(); };
  if (ins.size() == 1 && outs.size() == ranks_in(*this) && std::ranges::any_of(outs, differs)) {
    return all_to_all(outs, std::vector(outs.size(), ins.front()), options);
  }
  const std::vector<Tensor> parts = by_rank(*this, Operation::all_gather, outs, ins);
  return state_->call({Operation::all_gather, ins, parts}, options);
}

Task Group::reduce_scatter(Tensors outs, Tensors ins, Reduction reduction,
                           const CallOptions& options) const {
  const std::vector<Tensor> parts = by_rank(*this, Operation::reduce_scatter, ins, outs);
  return state_->call({Operation::reduce_scatter, parts, outs, reduction}, options);
}

Task Group::gather(Tensors outs, const Tensor& in, int root, const CallOptions& options) const {
  const auto sent = share_with_root(*this, in, root);
  return exchange(*this,
                  {.operation = Operation::gather, .in = {&in, 1}, .out = outs, .peer = root}, sent,
                  shares_on_root(*this, Operation::gather, outs, root), options);
}

Task Group::scatter(const Tensor& out, Tensors ins, int root, const CallOptions& options) const {
  const auto received = share_with_root(*this, out, root);
  return exchange(*this,
                  {.operation = Operation::scatter, .in = ins, .out = {&out, 1}, .peer = root},
                  shares_on_root(*this, Operation::scatter, ins, root), received, options);
}

Task Group::all_to_all(Tensors outs, Tensors ins, const CallOptions& options) const {
  return exchange(*this, {Operation::all_to_all, ins, outs},
                  shares_of(*this, Operation::all_to_all, ins),
                  shares_of(*this, Operation::all_to_all, outs), options);
}

Task Group::send(const Tensor& tensor, int to, int tag, const CallOptions& options) const {
  check_rank(to, size());
  check_message(*this, to, tag);
  return state_->call({.operation = Operation::send, .in = {&tensor, 1}, .peer = to, .tag = tag},
                      options);
}

Task Group::receive(const Tensor& tensor, int from, int tag, const CallOptions& options,
                    std::shared_ptr<int> sender) const {
  if (from != any_rank) check_rank(from, size());
  check_message(*this, size() == 1 ? 0 : from, tag);
  Task task = state_->start(
      {.operation = Operation::receive, .out = {&tensor, 1}, .peer = from, .tag = tag}, options,
      std::move(sender));
  // A receive on the host is not tracked, because a program may leave one posted for a message that
  // never comes.
  state_->finish_call(tensor.device.is_host() ? Task() : task, options);
  return task;
}

Task Group::batch_send_receive(std::span<const Message> sends, std::span<const Message> receives,
                               const CallOptions& options) const {
  std::vector<Request> requests;
  std::vector<Tensor> read;
  std::vector<Tensor> written;
  for (const auto& [tensor, peer, tag] : sends) {
    requests.push_back(
        {.operation = Operation::send, .in = {&tensor, 1}, .peer = peer, .tag = tag});
    read.push_back(tensor);
  }
  for (const auto& [tensor, peer, tag] : receives) {
    requests.push_back(
        {.operation = Operation::receive, .out = {&tensor, 1}, .peer = peer, .tag = tag});
    written.push_back(tensor);
  }
  if (requests.empty()) return {};
  for (const Request& request : requests) {
    check_rank(request.peer, size());
    check_message(*this, request.peer, request.tag);
    request.validate();
    check_same_device("batch", requests.front().device(), request.device());
  }
  refuse_overlap(written, read);
  return state_->finish_call(state_->start_batch(std::move(requests), options), options);
}

void Group::barrier(const CallOptions& options) const {
  CallOptions inline_call{
      .blocking = true, .order = {.follows = options.order.follows}, .timeout = options.timeout};
  if (options.order.stream) inline_call.order.follows.push_back(*options.order.stream);
  if (DeviceChannel* device =
          state_->owner_process.inherited() ? nullptr : state_->device_channel()) {
    state_->status().settle(device->last_collective());
  }
  state_->call({}, inline_call);
}

std::vector<int> Group::awaited() const { return state_->status().awaited(); }

void Group::close(std::chrono::nanoseconds grace) const {
  if (state_->owner_process.inherited()) return;
  state_->status().limit_waits(grace);
  if (DeviceChannel* device = state_->device_channel()) device->close();
  state_->host->close();
}

}  // namespace headrace
