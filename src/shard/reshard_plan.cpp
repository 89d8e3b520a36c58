#include "shard/reshard_plan.h"

#include <algorithm>
#include <map>
#include <set>
#include <utility>

#include "base/digest.h"
#include "base/errors.h"
#include "comm/common/request.h"

namespace headrace::shard {
namespace {

constexpr std::size_t max_peers_shown = 8;

// Returns the reduction of a Partial axis that has more than one rank, and nothing for any other
// axis.
std::optional<Reduction> reduction_on(const Sharding& sharding, std::size_t axis) {
  if (axis >= sharding.placements().size() || sharding.mesh().shape()[axis] == 1) return {};
  const auto* partial = std::get_if<Partial>(&sharding.placements()[axis]);
  return partial != nullptr ? std::optional(partial->reduction) : std::nullopt;
}

bool keeps_terms(const ReshardSpec& spec, std::size_t axis) {
  const auto reduction = reduction_on(spec.from, axis);
  return reduction && reduction == reduction_on(spec.to, axis) &&
         spec.from.mesh().shape()[axis] == spec.to.mesh().shape()[axis];
}

// Returns true if reducing an element with itself leaves it unchanged.
bool is_idempotent(Reduction reduction) {
  using enum Reduction;
  return reduction != sum && reduction != product && reduction != bit_xor;
}

Distribution distribution_of(const ReshardSpec& spec, const Sharding& sharding, bool is_result) {
  Distribution result{sharding.mesh(),
                      spec.shape.empty() ? Tiling({1}) : Tiling(spec.shape, sharding)};
  for (std::size_t index = 0; index < sharding.placements().size(); ++index) {
    const Axis axis = Axis::of(result.mesh, index);
    if (axis.size == 1 || std::holds_alternative<Shard>(sharding.placements()[index])) continue;
    const auto reduction = reduction_on(sharding, index);
    if (keeps_terms(spec, index)) {
      result.terms.push_back(axis);
    } else if (!reduction || (is_result && is_idempotent(*reduction))) {
      result.copies.push_back(axis);
    } else if (is_result) {
      result.zero_filled.push_back(axis);
    }
  }
  return result;
}

void check_terms(const ReshardSpec& spec, const Sharding& sharding) {
  std::set<Reduction> kinds;
  bool changes = false;
  for (std::size_t axis = 0; axis < sharding.placements().size(); ++axis) {
    const auto reduction = reduction_on(sharding, axis);
    if (!reduction) continue;
    kinds.insert(*reduction == Reduction::average ? Reduction::sum : *reduction);
    const Tensor none = Tensor::over(nullptr, spec.dtype, {0});
    Request{.operation = Operation::reduce, .in = {&none, 1}, .reduction = *reduction}.validate();
    if (*reduction == Reduction::average && spec.dtype <= DType::i64) {
      fail(Kind::invalid, "terms of ", name_of(spec.dtype),
           " have no exact average; use a sum, or a floating-point dtype");
    }
    changes = changes || !keeps_terms(spec, axis);
    if (&sharding == &spec.to && *reduction == Reduction::product && !keeps_terms(spec, axis)) {
      fail(Kind::invalid, "cannot split a tensor into the terms of a product, as ",
           sharding.describe(), " requires; use another placement for axis ", axis);
    }
  }
  if (changes && kinds.size() > 1) {
    fail(Kind::invalid, "the value of ", sharding.describe(),
         " depends on the order of its reductions; use the same one on every Partial axis");
  }
}

Bounds bounds_at(const Tiling& tiling, std::int64_t position) {
  Bounds bounds(tiling.shape.size());
  for (std::size_t dim = 0; dim < bounds.size(); ++dim) {
    Span& span = bounds[dim] = {0, tiling.shape[dim]};
    for (const Cut& cut : tiling.cuts[dim]) {
      const std::int64_t index = cut.is_fixed() ? cut.fixed : cut.axis.index_at(position);
      const Span part = chunk(span.size(), cut.axis.size, index);
      span = {span.begin + part.begin, span.begin + part.end};
    }
  }
  return bounds;
}

// Chooses the dimension to cut into `parts`. It prefers the outermost that divides evenly, since
// its parts have the longest contiguous runs, and otherwise takes the longest.
std::size_t dim_to_cut(const Dims& shape, std::int64_t parts) {
  auto dim = std::ranges::find_if(shape, [=](std::int64_t size) { return size % parts == 0; });
  if (dim == shape.end()) dim = std::ranges::max_element(shape);
  return static_cast<std::size_t>(dim - shape.begin());
}

// The number of elements that go to or come from each peer.
using ElementsByPeer = std::map<int, std::int64_t>;

std::string describe(const char* verb, const char* preposition, const ElementsByPeer& counts) {
  std::string words;
  std::size_t shown = 0;
  for (const auto& [peer, elements] : counts) {
    if (shown++ == max_peers_shown) {
      return text(words, ", and so on for ", counts.size(), " ranks in all");
    }
    words += text(words.empty() ? text("\n  ", verb) : ",", " ", elements, " ", preposition,
                  " rank ", peer);
  }
  return words;
}

}  // namespace

void ReshardSpec::check() const {
  for (const Sharding* sharding : {&from, &to}) {
    std::ignore = Tiling(shape, *sharding);
    check_terms(*this, *sharding);
  }
  // This throws if the size in bytes overflows.
  row_major_strides(shape, dtype);
}

std::uint64_t ReshardSpec::digest() const noexcept {
  return Digest().add(dtype, from.digest(), to.digest(), round_bytes).add_all(shape).value();
}

std::string ReshardSpec::describe() const {
  return text(headrace::describe(dtype, shape), " from ", from.describe(), " to ", to.describe());
}

Bounds SingleCollective::part(std::size_t member) const {
  return bounds_at(*parts, first_position + among.offset_of(static_cast<std::int64_t>(member)));
}

ReshardPlan::ReshardPlan(ReshardSpec given, int rank)
    : spec(std::move(given)),
      rank_(rank),
      from_(distribution_of(spec, spec.from, false)),
      to_(distribution_of(spec, spec.to, true)),
      position_(from_.mesh.position_of(rank)) {
  if (const auto position = to_.mesh.position_of(rank)) {
    is_zero_filled = to_.zero_filled.index_at(*position) != 0;
  }
  std::map<Reduction, Axes> reduced;
  for (std::size_t axis = 0; axis < spec.from.placements().size(); ++axis) {
    const auto reduction = reduction_on(spec.from, axis);
    if (reduction && !keeps_terms(spec, axis)) {
      reduced[*reduction].push_back(Axis::of(from_.mesh, axis));
    }
  }
  for (const auto& [reduction, axes] : reduced) {
    reduced_.insert(reduced_.end(), axes.begin(), axes.end());
    stages.push_back({ranks_along(axes), reduction});
  }

  if (stages.empty()) {
    send_recv.emplace(from_, to_, size_of(spec.dtype), rank);
    if (!send_recv->is_local() && to_.zero_filled.empty()) find_copy_collective();
    return;
  }
  // Replicas rule out a single collective: if each made the whole reduction, their bits might
  // differ.
  if (stages.size() == 1 && from_.copies.empty() && to_.zero_filled.empty())
    find_reduction_collective();
  if (!collective) cut_into_chunks();
}

std::vector<int> ReshardPlan::ranks_along(const Axes& axes) const {
  if (!position_) return {};
  const std::int64_t first = *position_ - axes.offset_of(axes.index_at(*position_));
  std::vector<int> ranks(static_cast<std::size_t>(axes.count()));
  for (std::int64_t index = 0; int& each : ranks) {
    each = from_.mesh.ranks()[static_cast<std::size_t>(first + axes.offset_of(index++))];
  }
  return ranks;
}

void ReshardPlan::find_copy_collective() {
  if (from_.mesh.ranks().size() > 1 || !to_.cutting().empty()) {
    return find_gather_or_scatter(Operation::all_gather, to_, from_);
  }
  std::set<int> ranks(to_.mesh.ranks().begin(), to_.mesh.ranks().end());
  ranks.insert(from_.mesh.ranks().front());
  if (ranks.size() == 1) return;
  collective.emplace(Operation::broadcast);
  if (ranks.contains(rank_)) collective->subgroup.ranks.assign(ranks.begin(), ranks.end());
}

void ReshardPlan::find_reduction_collective() {
  if (from_.mesh == to_.mesh && from_.tiling == to_.tiling) {
    collective.emplace(Operation::all_reduce).subgroup = stages.front();
  } else if (to_.copies.empty()) {
    find_gather_or_scatter(Operation::reduce_scatter, from_, to_);
    if (collective) collective->subgroup.reduction = stages.front().reduction;
  }
}

void ReshardPlan::find_gather_or_scatter(Operation operation, const Distribution& coarse,
                                         const Distribution& fine) {
  auto further = further_cuts(coarse, fine);
  if (!further) return;
  Axes among;
  for (std::size_t dim = 0; dim < further->size(); ++dim) {
    std::int64_t chunks = 1;
    for (const Cut& cut : fine.tiling.cuts[dim]) {
      chunks *= cut.axis.size * std::min(cut.split_factor, fine.tiling.shape[dim] + 1);
      if (!(*further)[dim].empty() && fine.tiling.shape[dim] % chunks != 0) return;
    }
    for (const Cut& cut : (*further)[dim]) {
      if (cut.split_factor > 1) return;
      among.push_back(cut.axis);
    }
  }
  collective.emplace(operation).subgroup.ranks = ranks_along(among);
  collective->among = among;
  if (!position_) return;
  collective->parts.emplace(coarse.tiling.local_shape(*position_)).cuts = std::move(*further);
  collective->first_position = *position_ - among.offset_of(among.index_at(*position_));
}

void ReshardPlan::cut_into_chunks() {
  Dims part = from_.tiling.local_shape(0);
  spreading_.resize(part.size());
  Axes left = reduced_;
  left.insert(left.end(), from_.copies.begin(), from_.copies.end());
  const auto spread = [&](const Axis axis, std::size_t dim) {
    spreading_[dim].push_back({axis});
    part[dim] = divide_up(part[dim], axis.size);
    std::erase(left, axis);
  };
  // If the result is sharded along one of these axes, each rank reduces the part that it will keep.
  for (std::size_t dim = 0; dim < part.size() && from_.mesh == to_.mesh; ++dim) {
    for (const Cut& cut : to_.tiling.cuts[dim]) {
      if (std::ranges::count(left, cut.axis) > 0) spread(cut.axis, dim);
    }
  }
  while (!left.empty()) spread(left.front(), dim_to_cut(part, left.front().size));

  const auto room = static_cast<std::int64_t>(spec.round_bytes / size_of(spec.dtype));
  const std::int64_t most = std::max<std::int64_t>(1, room / reduced_.count());
  for (std::int64_t& size : part) {
    const std::int64_t row = size == 0 ? 0 : elements_in(part) / size;
    const std::int64_t rows = row == 0 ? size : std::clamp<std::int64_t>(most / row, 1, size);
    chunk_counts_.push_back(size == 0 ? 1 : divide_up(size, rows));
    size = divide_up(size, chunk_counts_.back());
  }
}

std::int64_t ReshardPlan::chunk_count() const noexcept {
  return chunk_counts_.empty() ? 0 : elements_in(chunk_counts_);
}

ReductionChunk ReshardPlan::reduction_chunk(std::int64_t index) const {
  Tiling within(from_.tiling.local_shape(position_.value_or(0)));
  within.cuts = spreading_;
  Distribution reduced{.mesh = from_.mesh, .tiling = from_.tiling, .terms = from_.terms};
  for (std::size_t dim = within.cuts.size(); dim-- > 0; index /= chunk_counts_[dim]) {
    std::vector<Cut>& cuts = within.cuts[dim];
    cuts.push_back({.axis = {chunk_counts_[dim]}, .fixed = index % chunk_counts_[dim]});
    reduced.tiling.cuts[dim].insert(reduced.tiling.cuts[dim].end(), cuts.begin(), cuts.end());
  }

  ReductionChunk reduction_chunk{
      {}, {}, SendRecvPlan(std::move(reduced), to_, size_of(spec.dtype), rank_)};
  if (!position_) return reduction_chunk;
  reduction_chunk.own_shape = within.local_shape(*position_);
  const std::int64_t first = *position_ - reduced_.offset_of(reduced_.index_at(*position_));
  for (std::int64_t member = 0; member < reduced_.count(); ++member) {
    reduction_chunk.parts.push_back(bounds_at(within, first + reduced_.offset_of(member)));
  }
  return reduction_chunk;
}

std::string ReshardPlan::describe() const {
  std::string words = text(spec.describe(), ", on rank ", rank_, ":");
  const auto add_call = [&](Operation operation, const Subgroup& subgroup) {
    if (subgroup.ranks.empty()) return;
    const bool reduces = Request{operation}.is_reduction();
    words +=
        text("\n  ", name_of(operation), reduces ? text("(", name_of(subgroup.reduction), ")") : "",
             " among ", Mesh(subgroup.ranks).describe());
  };
  if (collective) {
    add_call(collective->operation, collective->subgroup);
    return words;
  }
  for (const Subgroup& stage : stages) add_call(Operation::reduce_scatter, stage);

  ElementsByPeer sent;
  ElementsByPeer received;
  const auto add = [&](const SendRecvPlan& each) {
    each.each_send(
        0, [&](const Transfer& transfer) { sent[transfer.peer] += transfer.elements.size(); });
    each.each_receive(
        0, [&](const Transfer& transfer) { received[transfer.peer] += transfer.elements.size(); });
  };
  if (send_recv) add(*send_recv);
  for (std::int64_t index = 0; index < chunk_count(); ++index)
    add(reduction_chunk(index).send_recv);
  if (const auto kept = sent.extract(rank_))
    words += text("\n  keeps ", kept.mapped(), " elements");
  received.erase(rank_);
  if (is_zero_filled) words += "\n  holds zeros";
  return words + shard::describe("sends", "to", sent) +
         shard::describe("receives", "from", received);
}

std::size_t ReshardPlan::footprint() const noexcept {
  constexpr std::size_t small_lists = 1024;
  std::size_t ranks = collective ? collective->subgroup.ranks.size() : 0;
  for (const Subgroup& stage : stages) ranks += stage.ranks.size();
  return sizeof(ReshardPlan) + small_lists + (ranks * sizeof(int)) +
         (send_recv ? send_recv->footprint() : 0);
}

}  // namespace headrace::shard
