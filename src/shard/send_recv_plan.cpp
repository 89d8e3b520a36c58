#include "shard/send_recv_plan.h"

#include <algorithm>
#include <utility>

namespace headrace::shard {
namespace {

// A box is split among several senders only if each of them gets at least this much.
constexpr std::size_t min_shared_bytes = 64 << 10;

std::vector<std::vector<Overlap>> overlaps_of(const Tiling& own, std::int64_t position,
                                              const Tiling& other) {
  std::vector<std::vector<Overlap>> overlaps;
  overlaps.reserve(own.shape.size());
  for (std::size_t dim = 0; dim < own.shape.size(); ++dim) {
    overlaps.push_back(other.overlaps(dim, own.spans(dim, position)));
  }
  return overlaps;
}

// Calls visit(offset, elements) with `box` set to each combination of one overlap from every
// dimension.
template <typename Visit>
void each_box(std::span<const std::vector<Overlap>> overlaps, std::span<Span> box,
              std::int64_t offset, std::int64_t elements, const Visit& visit) {
  if (overlaps.empty()) return visit(offset, elements);
  for (const Overlap& overlap : overlaps.front()) {
    box.front() = overlap.local;
    each_box(overlaps.subspan(1), box.subspan(1), offset + overlap.offset,
             elements * overlap.local.size(), visit);
  }
}

int rank_at(const std::vector<int>& ranks, std::int64_t position) {
  return ranks[static_cast<std::size_t>(position)];
}

}  // namespace

std::int64_t elements_in(const Dims& shape) noexcept {
  std::int64_t elements = 1;
  for (const std::int64_t size : shape) elements *= size;
  return elements;
}

std::int64_t Axes::count() const noexcept {
  std::int64_t product = 1;
  for (const Axis& axis : *this) product *= axis.size;
  return product;
}

std::int64_t Axes::index_at(std::int64_t position) const noexcept {
  std::int64_t index = 0;
  for (const Axis& axis : *this) index = (index * axis.size) + axis.index_at(position);
  return index;
}

std::int64_t Axes::offset_of(std::int64_t index) const noexcept {
  std::int64_t offset = 0;
  for (auto axis = rbegin(); axis != rend(); index /= axis->size, ++axis) {
    offset += index % axis->size * axis->stride;
  }
  return offset;
}

Axes Distribution::cutting() const {
  Axes axes;
  for (const auto& cuts : tiling.cuts) {
    for (const Cut& cut : cuts) {
      if (!cut.is_fixed()) axes.push_back(cut.axis);
    }
  }
  return axes;
}

std::optional<std::vector<std::vector<Cut>>> further_cuts(const Distribution& coarse,
                                                          const Distribution& fine) {
  if (coarse.mesh != fine.mesh) return std::nullopt;
  std::vector<std::vector<Cut>> further;
  for (std::size_t dim = 0; dim < fine.tiling.cuts.size(); ++dim) {
    const auto& [first, all] = std::tie(coarse.tiling.cuts[dim], fine.tiling.cuts[dim]);
    const auto [left, rest] = std::ranges::mismatch(first, all);
    if (left != first.end() && !left->is_fixed()) return std::nullopt;
    further.emplace_back(rest, all.end());
  }
  return further;
}

SendRecvPlan::SendRecvPlan(Distribution from, Distribution to, std::size_t element_bytes, int rank)
    : from_(std::move(from)),
      to_(std::move(to)),
      receivers_(to_.cutting()),
      replicas_(from_.copies.count()),
      min_shared_(static_cast<std::int64_t>(min_shared_bytes / element_bytes)),
      is_local_(further_cuts(from_, to_).has_value()),
      as_sender_(from_.mesh.position_of(rank)),
      as_receiver_(to_.mesh.position_of(rank)) {
  receivers_.insert(receivers_.end(), to_.copies.begin(), to_.copies.end());
  const std::int64_t pieces = from_.cutting().count();
  max_ways_ = std::max<std::int64_t>(1, replicas_ / divide_up(receivers_.count(), pieces));

  // A sender sends each element to at most the ranks of its own replica, and its share of the other
  // receivers.
  const std::int64_t copies = to_.copies.count();
  const std::int64_t fan_out =
      std::min(copies, (pieces * from_.terms.count()) + divide_up(copies, replicas_));
  Tiling largest = from_.tiling;
  for (auto& cuts : largest.cuts) {
    for (Cut& cut : cuts) cut.fixed = 0;
  }
  const std::int64_t held = elements_in(largest.local_shape(0));
  const std::int64_t taken = std::min(elements_in(to_.tiling.local_shape(0)), held * pieces);
  load_ = static_cast<std::size_t>(std::max(held * fan_out, taken)) * element_bytes;

  if (as_receiver_ && to_.zero_filled.index_at(*as_receiver_) != 0) as_receiver_.reset();
  if (as_sender_) sent_ = overlaps_of(from_.tiling, *as_sender_, to_.tiling);
  if (as_receiver_) received_ = overlaps_of(to_.tiling, *as_receiver_, from_.tiling);
}

SendRecvPlan::Senders SendRecvPlan::senders_to(std::int64_t position, std::int64_t elements,
                                               std::int64_t rotation) const {
  if (replicas_ == 1) return {};
  // A receiver that is in the source mesh reads from its own replica, and so from itself if it has
  // the box.
  if (const auto own = from_.mesh.position_of(rank_at(to_.mesh.ranks(), position))) {
    return {from_.copies.index_at(*own)};
  }
  const std::int64_t ways = std::clamp<std::int64_t>(elements / min_shared_, 1, max_ways_);
  return {((rotation * receivers_.count()) + receivers_.index_at(position)) * ways % replicas_,
          ways};
}

void SendRecvPlan::each_send(std::int64_t rotation, const Visit& visit) const {
  if (!as_sender_) return;
  const std::vector<int>& ranks = to_.mesh.ranks();
  const std::int64_t replica = from_.copies.index_at(*as_sender_);
  const std::int64_t copies = to_.copies.count();
  const std::int64_t term = to_.terms.offset_of(from_.terms.index_at(*as_sender_));
  std::vector<Span> box(sent_.size());
  each_box(sent_, box, term, 1, [&](std::int64_t offset, std::int64_t elements) {
    for (std::int64_t copy = 0; copy < copies; ++copy) {
      const std::int64_t position = offset + to_.copies.offset_of(copy);
      const auto [first, ways] = senders_to(position, elements, rotation);
      const std::int64_t way = replica - first + (replica < first ? replicas_ : 0);
      if (way < ways) visit({rank_at(ranks, position), box, chunk(elements, ways, way)});
    }
  });
}

void SendRecvPlan::each_receive(std::int64_t rotation, const Visit& visit) const {
  if (!as_receiver_) return;
  const std::vector<int>& ranks = from_.mesh.ranks();
  const std::int64_t term = from_.terms.offset_of(to_.terms.index_at(*as_receiver_));
  std::vector<Span> box(received_.size());
  each_box(received_, box, term, 1, [&](std::int64_t offset, std::int64_t elements) {
    const auto [first, ways] = senders_to(*as_receiver_, elements, rotation);
    for (std::int64_t way = 0; way < ways; ++way) {
      // offset_of takes its index modulo the number of replicas.
      const std::int64_t position = offset + from_.copies.offset_of(first + way);
      visit({rank_at(ranks, position), box, chunk(elements, ways, way)});
    }
  });
}

std::size_t SendRecvPlan::footprint() const noexcept {
  std::size_t overlaps = 0;
  for (const auto& each : sent_) overlaps += each.capacity();
  for (const auto& each : received_) overlaps += each.capacity();
  return overlaps * sizeof(Overlap);
}

}  // namespace headrace::shard
