#include "shard/reshard_executor.h"

#include <algorithm>
#include <numeric>
#include <utility>

namespace headrace::shard {
namespace {

// In a call with several tensors, a tensor of which this many would fit in a round shares its
// round, even if it could be a collective of its own.
constexpr std::size_t small_tensors_per_round = 8;

Tensor box_of(Tensor piece, std::span<const Span> bounds) {
  for (std::size_t dim = 0; dim < bounds.size(); ++dim) {
    piece.shape[dim] = bounds[dim].size();
    piece.data = static_cast<std::byte*>(piece.data) + (bounds[dim].begin * piece.strides[dim]);
  }
  return piece;
}

// Views a tensor as bytes, so that one collective can carry a mix of dtypes.
Tensor as_bytes(Tensor tensor) {
  tensor.shape.push_back(static_cast<std::int64_t>(size_of(tensor.dtype)));
  tensor.strides.push_back(1);
  tensor.dtype = DType::u8;
  return tensor;
}

// Appends views that cover a range of the tensor's elements, in row-major order. Their shapes
// depend only on the tensor's shape. The dimensions before `dim` must have size 1.
void add_range(const Tensor& tensor, Span range, std::vector<Tensor>& out, std::size_t dim = 0) {
  if (range.size() <= 0) return;
  const std::int64_t elements = elements_in(tensor.shape);
  if (range.size() == elements) return out.push_back(tensor);
  const std::int64_t row = elements / tensor.shape[dim];
  for (std::int64_t at = range.begin; at < range.end;) {
    const std::int64_t index = at / row;
    const std::int64_t start = index * row;
    if (const std::int64_t rows = (range.end - at) / row; at == start && rows > 0) {
      out.push_back(tensor.slice(dim, index, index + rows));
      at += rows * row;
    } else {
      const std::int64_t end = std::min(range.end, start + row);
      add_range(tensor.slice(dim, index, index + 1), {at - start, end - start}, out, dim + 1);
      at = end;
    }
  }
}

}  // namespace

ReshardExecutor::ReshardExecutor(Transport& transport, SubgroupCache& subgroups, Scratch& sums,
                                 std::size_t round_bytes, std::size_t tensors)
    : transport_(transport),
      subgroups_(subgroups),
      sums_(sums),
      round_bytes_(round_bytes),
      has_several_tensors_(tensors > 1),
      rank_(subgroups.ranks().ranks()[static_cast<std::size_t>(subgroups.whole().rank())]) {
  sums_.reset();
}

std::int64_t ReshardExecutor::rounds_for(std::size_t bytes) const noexcept {
  return static_cast<std::int64_t>((bytes + round_bytes_ - 1) / round_bytes_);
}

void ReshardExecutor::add(const ReshardPlan& plan, Tensor dst, Tensor src) {
  ++rotation_;
  if (elements_in(plan.spec.shape) == 0) return;
  for (Tensor* piece : {&dst, &src}) {
    if (piece->shape.empty()) {
      *piece = Tensor::over(piece->data, piece->dtype, {1}, piece->device, piece->owner);
    }
  }
  if (plan.is_zero_filled && dst.bytes() > 0) {
    Tensor zeros = transport_.zero(dst.device);
    zeros = {zeros.data, dst.dtype, dst.shape, Dims(dst.shape.size()), zeros.device, zeros.owner};
    transport_.copy({&dst, 1}, {&zeros, 1});
  }

  const bool shares_a_round = has_several_tensors_ && plan.send_recv &&
                              plan.send_recv->load() < round_bytes_ / small_tensors_per_round;
  if (plan.collective && !shares_a_round) {
    return run_collective(*plan.collective, dst, src, plan.spec.from.mesh().ranks().front());
  }
  if (plan.send_recv) {
    make_room(plan.send_recv->is_local() ? 0 : plan.send_recv->load());
    return send_recv(*plan.send_recv, dst, src);
  }
  for (std::int64_t index = 0; index < plan.chunk_count(); ++index) {
    reduce(plan, plan.reduction_chunk(index), dst, src);
  }
}

void ReshardExecutor::run_collective(const SingleCollective& collective, const Tensor& dst,
                                     const Tensor& src, int root) {
  const std::vector<int>& ranks = collective.subgroup.ranks;
  const Operation operation = collective.operation;
  const bool broadcasts = operation == Operation::broadcast;
  const bool is_root = broadcasts && root == rank_;
  const Tensor& whole = operation == Operation::reduce_scatter || is_root ? src : dst;
  if (whole.bytes() == 0) return;
  const Group group = subgroups_.of(ranks);

  std::vector<Tensor> parts;
  for (std::size_t member = 0; collective.parts && member < ranks.size(); ++member) {
    parts.push_back(box_of(whole, collective.part(member)));
  }
  if (is_root && dst.bytes() > 0) transport_.copy({&dst, 1}, {&src, 1});
  const std::int64_t rounds = rounds_for(whole.bytes());
  for (std::int64_t round = 0; round < rounds; ++round) {
    // Returns the views of a piece for this round: one range of the piece, or of each of its parts.
    const auto side = [&](const Tensor& piece) {
      std::vector<Tensor> views;
      for (const Tensor& each : collective.parts && &piece == &whole
                                    ? std::span(std::as_const(parts))
                                    : std::span(&piece, 1)) {
        add_range(each, chunk(elements_in(each.shape), rounds, round), views);
      }
      return views;
    };
    const auto in = broadcasts && !is_root ? std::vector<Tensor>() : side(src);
    const auto out = is_root ? std::vector<Tensor>() : side(dst);
    if (in.empty() && out.empty()) break;
    Request request{operation, in, out, collective.subgroup.reduction};
    request.is_disjoint = true;
    if (broadcasts) request.peer = static_cast<int>(std::ranges::find(ranks, root) - ranks.begin());
    transport_.call(group, request);
  }
}

void ReshardExecutor::reduce(const ReshardPlan& plan, const ReductionChunk& reduction_chunk,
                             const Tensor& dst, const Tensor& src) {
  make_room(reduction_chunk.send_recv.load());
  std::vector<Tensor> parts;
  std::int64_t longest = 0;
  for (const Bounds& bounds : reduction_chunk.parts) {
    Dims shape;
    for (const Span& span : bounds) shape.push_back(span.size());
    // An empty piece may have any shape, so no box can be taken from it.
    parts.push_back(elements_in(shape) > 0 ? box_of(src, bounds) : Tensor{.shape = {0}});
    longest = std::max(longest, elements_in(shape));
  }
  if (longest == 0) return send_recv(reduction_chunk.send_recv, dst, {});

  // A reduce-scatter needs parts of equal size, so shorter parts are padded. The padding is reduced
  // too, but never read.
  std::vector<Tensor> terms;
  std::optional<Tensor> filler;
  for (Tensor& part : parts) {
    const std::int64_t missing = longest - elements_in(part.shape);
    if (missing < longest) terms.push_back(std::move(part));
    if (missing > 0 && !filler) filler = sums_.take(src.dtype, {longest});
    if (missing > 0) terms.push_back(filler->slice(0, 0, missing));
  }
  auto slots = std::ssize(parts);
  for (const Subgroup& stage : plan.stages) {
    slots /= std::ssize(stage.ranks);
    const Tensor sum = sums_.take(src.dtype, {slots * longest});
    transport_.call(subgroups_.of(stage.ranks),
                    {Operation::reduce_scatter, terms, {&sum, 1}, stage.reduction});
    terms = {sum};
  }
  const Tensor& sum = terms.front();
  send_recv(reduction_chunk.send_recv, dst,
            Tensor::over(sum.data, sum.dtype, reduction_chunk.own_shape, sum.device, sum.owner));
}

void ReshardExecutor::send_recv(const SendRecvPlan& send_recv, const Tensor& dst,
                                const Tensor& src) {
  const std::int64_t rounds = send_recv.is_local() ? 1 : rounds_for(send_recv.load());
  std::vector<Tensor> views;
  for (std::int64_t round = 0; round < rounds; ++round) {
    if (round > 0) issue_transfers();
    const auto collect = [&](const Tensor& piece, std::vector<Tensor>& kept,
                             std::vector<PeerView>& moved) {
      return [&](const Transfer& transfer) {
        const auto [begin, end] = chunk(transfer.elements.size(), rounds, round);
        const Span range{transfer.elements.begin + begin, transfer.elements.begin + end};
        if (transfer.peer == rank_) return add_range(box_of(piece, transfer.box), range, kept);
        views.clear();
        add_range(box_of(piece, transfer.box), range, views);
        const auto peer = static_cast<std::size_t>(*subgroups_.ranks().position_of(transfer.peer));
        for (Tensor& view : views) moved.push_back({peer, as_bytes(std::move(view))});
      };
    };
    send_recv.each_send(rotation_, collect(src, kept_from_, sent_));
    send_recv.each_receive(rotation_, collect(dst, kept_to_, received_));
    needs_call_ = needs_call_ || !send_recv.is_local();
  }
}

void ReshardExecutor::make_room(std::size_t bytes) {
  if (load_ + bytes > round_bytes_) flush();
  load_ += bytes;
}

void ReshardExecutor::flush() {
  issue_transfers();
  load_ = 0;
  sums_.reset();
}

void ReshardExecutor::issue_transfers() {
  transport_.copy(std::exchange(kept_to_, {}), std::exchange(kept_from_, {}));
  if (!std::exchange(needs_call_, false)) return;

  struct Side {
    // Sorts the views by peer, and keeps their order for each peer.
    Side(std::vector<PeerView> transfers, std::size_t ranks)
        : tensors(transfers.size()), shares(ranks) {
      std::vector<std::size_t> next(ranks);
      for (const PeerView& transfer : transfers) ++next[transfer.peer];
      std::exclusive_scan(next.begin(), next.end(), next.begin(), std::size_t{0});
      for (auto& [peer, bytes] : transfers) {
        shares[peer] += bytes.bytes();
        tensors[next[peer]++] = std::move(bytes);
      }
    }
    std::vector<Tensor> tensors;
    std::vector<std::size_t> shares;
  };
  const std::size_t ranks = subgroups_.ranks().ranks().size();
  const Side in(std::exchange(sent_, {}), ranks);
  const Side out(std::exchange(received_, {}), ranks);
  transport_.call(subgroups_.whole(), {.operation = Operation::all_to_all,
                                       .in = in.tensors,
                                       .out = out.tensors,
                                       .in_shares = in.shares,
                                       .out_shares = out.shares,
                                       .is_disjoint = true});
}

}  // namespace headrace::shard
