#include <algorithm>
#include <numeric>
#include <utility>

#include "base/digest.h"
#include "base/errors.h"
#include "comm/common/request.h"
#include "headrace/mesh.h"
#include "shard/tiling.h"

namespace headrace {
namespace {

using Steps = std::vector<Sharding::Step>;

std::vector<std::size_t> first_to_last(const Mesh& mesh) {
  std::vector<std::size_t> axes(mesh.shape().size());
  std::iota(axes.begin(), axes.end(), std::size_t{0});
  return axes;
}

// Converts split factors to an order of ordinary shards. It returns nothing if no order is
// equivalent to them.
std::optional<Steps> as_order(const Mesh& mesh, const Steps& given) {
  Steps steps;
  for (std::size_t index = given.size(); index-- > 0;) {
    const auto& [axis, shard] = given[index];
    auto place = steps.begin();
    std::int64_t chunks = 1;
    for (; chunks < shard.split_factor && place != steps.end(); ++place) {
      if (place->shard.dim == shard.dim) chunks *= mesh.shape()[place->axis];
    }
    if (chunks != shard.split_factor) return std::nullopt;
    steps.insert(place, {axis, {shard.dim}});
  }
  return steps;
}

// Sorts the steps by dimension, so that equivalent shardings compare equal: only the order within
// one dimension matters. Steps with a negative dimension are left alone, since it may equal any
// other.
void normalize(Steps& steps) {
  const auto dim = [](const Sharding::Step& step) { return step.shard.dim; };
  if (std::ranges::any_of(steps, [](int each) { return each < 0; }, dim)) return;
  for (auto step = steps.begin(); step != steps.end(); ++step) {
    std::rotate(std::ranges::upper_bound(steps.begin(), step, dim(*step), {}, dim), step, step + 1);
  }
}

std::string name_of(const Placement& placement) {
  if (const auto* partial = std::get_if<Partial>(&placement)) {
    return text("Partial(", name_of(partial->reduction), ")");
  }
  const auto* shard = std::get_if<Shard>(&placement);
  if (shard == nullptr) return "Replicate";
  const bool strided = shard->split_factor > 1;
  return text("Shard(", shard->dim, strided ? text(", split ", shard->split_factor) : "", ")");
}

}  // namespace

Sharding::Sharding(Mesh mesh, std::vector<Placement> placements)
    : mesh_(std::move(mesh)), placements_(std::move(placements)) {
  check_placements();
  cut_in(first_to_last(mesh_));
  if (auto ordered = as_order(mesh_, steps_)) steps_ = std::move(*ordered);
  normalize(steps_);
}

Sharding::Sharding(Mesh mesh, std::vector<Placement> placements,
                   const std::vector<std::size_t>& order)
    : mesh_(std::move(mesh)), placements_(std::move(placements)) {
  check_placements();
  if (!std::ranges::is_permutation(order, first_to_last(mesh_))) {
    fail(Kind::invalid, "the order must list each axis of the mesh once, as the numbers from 0 to ",
         mesh_.shape().size() - 1);
  }
  cut_in(order);
  normalize(steps_);
}

void Sharding::check_placements() const {
  if (placements_.size() != mesh_.shape().size()) {
    fail(Kind::invalid, "the mesh ", mesh_.describe(),
         " needs a placement for each axis: ", mesh_.shape().size(), ", not ", placements_.size());
  }
}

void Sharding::cut_in(const std::vector<std::size_t>& order) {
  for (const std::size_t axis : order) {
    const auto* shard = std::get_if<Shard>(&placements_[axis]);
    if (shard == nullptr) continue;
    if (shard->split_factor < 1)
      fail(Kind::invalid, "a split factor must be at least 1, but that of axis ", axis, " is ",
           shard->split_factor);
    steps_.push_back({axis, *shard});
  }
}

Dims Sharding::local_shape(const Dims& shape, int rank) const {
  const shard::Tiling tiling(shape, *this);
  const auto position = mesh_.position_of(rank);
  return position ? tiling.local_shape(*position) : Dims{0};
}

std::vector<Region> Sharding::regions(const Dims& shape, int rank) const {
  const shard::Tiling tiling(shape, *this);
  const auto position = mesh_.position_of(rank);
  if (!position) return {};
  std::vector<Region> regions(1);
  for (std::size_t dim = 0; dim < shape.size(); ++dim) {
    const shard::Spans spans = tiling.spans(dim, *position);
    for (const Region& outer : std::exchange(regions, {})) {
      for (std::int64_t local = 0; const shard::Span& span : spans) {
        Region& region = regions.emplace_back(outer);
        region.origin.push_back(span.begin);
        region.local_origin.push_back(local);
        region.extent.push_back(span.size());
        local += span.size();
      }
    }
  }
  return regions;
}

std::int64_t Sharding::replicas() const noexcept {
  std::int64_t count = 1;
  for (std::size_t axis = 0; axis < placements_.size(); ++axis) {
    if (std::holds_alternative<Replicate>(placements_[axis])) count *= mesh_.shape()[axis];
  }
  return count;
}

std::uint64_t Sharding::digest() const noexcept {
  Digest digest;
  digest.add(mesh_.digest());
  for (const Placement& placement : placements_) {
    const auto* partial = std::get_if<Partial>(&placement);
    digest.add(placement.index(), partial != nullptr ? partial->reduction : Reduction::sum);
  }
  for (const auto& [axis, shard] : steps_) digest.add(axis, shard.dim, shard.split_factor);
  return digest.value();
}

std::string Sharding::describe() const {
  std::string words;
  for (const Placement& each : placements_) words += (words.empty() ? "" : ", ") + name_of(each);
  return text("(", words, ") on ", mesh_.describe());
}

}  // namespace headrace
