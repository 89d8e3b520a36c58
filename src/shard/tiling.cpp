#include "shard/tiling.h"

#include <algorithm>
#include <span>
#include <utility>

#include "base/errors.h"

namespace headrace::shard {
namespace {

std::int64_t length_of(const Spans& spans) {
  std::int64_t length = 0;
  for (const Span& span : spans) length += span.size();
  return length;
}

Spans all_of(std::int64_t size) { return size > 0 ? Spans{{0, size}} : Spans(); }

// Appends the indices at the positions `local` in the concatenation of `spans`.
void take(const Spans& spans, Span local, Spans& out) {
  for (const Span& span : spans) {
    const Span taken{span.begin + std::max<std::int64_t>(local.begin, 0),
                     span.begin + std::min(local.end, span.size())};
    local = {local.begin - span.size(), local.end - span.size()};
    if (taken.size() <= 0) continue;
    if (!out.empty() && out.back().end == taken.begin) {
      out.back().end = taken.end;
    } else {
      out.push_back(taken);
    }
  }
}

void apply(const Cut& cut, std::int64_t index, const Spans& spans, Spans& out) {
  out.clear();
  const std::int64_t length = length_of(spans);
  const std::int64_t each = divide_up(length, cut.split_factor);
  for (std::int64_t begin = 0; begin < length; begin += each) {
    const Span part = chunk(std::min(each, length - begin), cut.axis.size, index);
    take(spans, {begin + part.begin, begin + part.end}, out);
  }
}

// Finds the ranks whose indices overlap `own`. It descends through the cuts of one dimension, and
// visits only the chunks that can overlap.
class Search {
 public:
  Search(std::span<const Cut> cuts, const Spans& own)
      : cuts_(cuts), own_(own), chunks_(cuts.size()) {}

  void descend(std::size_t depth, const Spans& spans, std::int64_t offset) {
    if (spans.empty() || spans.back().end <= own_.front().begin ||
        own_.back().end <= spans.front().begin) {
      return;
    }
    if (depth == cuts_.size()) return intersect(spans, offset);
    const Cut& cut = cuts_[depth];
    Spans& next = chunks_[depth];
    if (cut.is_fixed()) {
      apply(cut, cut.fixed, spans, next);
      return descend(depth + 1, next, offset);
    }
    if (cut.split_factor > 1 || spans.size() > 1) {
      for (std::int64_t index = 0; index < cut.axis.size; ++index) {
        apply(cut, index, spans, next);
        descend(depth + 1, next, offset + (index * cut.axis.stride));
      }
      return;
    }
    const auto [begin, end] = spans.front();
    const std::int64_t each = divide_up(end - begin, cut.axis.size);
    const std::int64_t last = std::min(end, own_.back().end);
    next.resize(1);
    for (std::int64_t index = (std::max(begin, own_.front().begin) - begin) / each;
         begin + (index * each) < last; ++index) {
      next.front() = {begin + (index * each), std::min(end, begin + ((index + 1) * each))};
      descend(depth + 1, next, offset + (index * cut.axis.stride));
    }
  }

  std::vector<Overlap> found;

 private:
  void intersect(const Spans& theirs, std::int64_t offset) {
    std::int64_t before = 0;
    auto other = theirs.begin();
    for (auto own = own_.begin(); own != own_.end() && other != theirs.end();) {
      const Span shared{std::max(own->begin, other->begin), std::min(own->end, other->end)};
      const std::int64_t shift = before - own->begin;
      if (shared.size() > 0) found.push_back({offset, {shared.begin + shift, shared.end + shift}});
      if (own->end < other->end) {
        before += own->size();
        ++own;
      } else {
        ++other;
      }
    }
  }

  std::span<const Cut> cuts_;
  const Spans& own_;
  // There is one buffer for each depth, so that descending allocates nothing.
  std::vector<Spans> chunks_;
};

}  // namespace

Span chunk(std::int64_t size, std::int64_t parts, std::int64_t index) noexcept {
  const std::int64_t each = divide_up(size, parts);
  return {std::min(size, index * each), std::min(size, (index + 1) * each)};
}

Axis Axis::of(const Mesh& mesh, std::size_t axis) {
  const Dims& shape = mesh.shape();
  std::int64_t stride = 1;
  for (std::size_t later = axis + 1; later < shape.size(); ++later) stride *= shape[later];
  return {shape[axis], stride};
}

Tiling::Tiling(Dims whole) : shape(std::move(whole)), cuts(shape.size()) {
  if (std::ranges::any_of(shape, [](std::int64_t size) { return size < 0; })) {
    fail(Kind::invalid, "a tensor cannot have a negative size, but one dimension has size ",
         std::ranges::min(shape));
  }
}

Tiling::Tiling(Dims whole, const Sharding& sharding) : Tiling(std::move(whole)) {
  for (const auto& [axis, shard] : sharding.steps()) {
    const std::int64_t dim = shard.dim < 0 ? shard.dim + std::ssize(shape) : shard.dim;
    if (dim < 0 || dim >= std::ssize(shape)) {
      fail(Kind::invalid, "cannot shard dimension ", shard.dim, " of a tensor that has ",
           shape.size(), " dimensions");
    }
    const Cut cut{Axis::of(sharding.mesh(), axis), shard.split_factor};
    if (cut.axis.size > 1) cuts[static_cast<std::size_t>(dim)].push_back(cut);
  }
}

Spans Tiling::spans(std::size_t dim, std::int64_t position) const {
  Spans held = all_of(shape[dim]);
  Spans next;
  for (const Cut& cut : cuts[dim]) {
    apply(cut, cut.is_fixed() ? cut.fixed : cut.axis.index_at(position), held, next);
    held.swap(next);
  }
  return held;
}

Dims Tiling::local_shape(std::int64_t position) const {
  Dims local = shape;
  for (std::size_t dim = 0; dim < shape.size(); ++dim) {
    if (!cuts[dim].empty()) local[dim] = length_of(spans(dim, position));
  }
  return local;
}

std::vector<Overlap> Tiling::overlaps(std::size_t dim, const Spans& own) const {
  if (own.empty()) return {};
  Search search(cuts[dim], own);
  search.descend(0, all_of(shape[dim]), 0);
  return std::move(search.found);
}

}  // namespace headrace::shard
