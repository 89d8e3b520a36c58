#include "transfer/overlap.h"

#include <algorithm>
#include <cstdlib>
#include <functional>
#include <optional>
#include <vector>

#include "base/errors.h"

namespace headrace {
namespace {

// Represents an axis as the set of offsets stride * {0, ..., last}.
struct Term {
  std::int64_t stride;
  std::int64_t last;
};

void add_terms(const Tensor& tensor, std::vector<Term>& terms) {
  for (std::size_t axis = 0; axis < tensor.shape.size(); ++axis) {
    if (tensor.shape[axis] > 1) {
      terms.push_back({std::abs(tensor.strides[axis]), tensor.shape[axis] - 1});
    }
  }
}

// Returns true if one offset from each term can add up to a value in [low, high]. This is a
// knapsack problem, but real layouts nest, which leaves one or two choices at each level. If the
// search uses up `tries`, the answer is true.
bool reaches(std::span<const Term> terms, std::int64_t low, std::int64_t high, int& tries) {
  if (high < 0) return false;
  if (terms.empty()) return low <= 0;
  std::int64_t rest = 0;
  for (const Term& term : terms.subspan(1)) rest += term.stride * term.last;
  const auto [stride, last] = terms.front();
  const std::int64_t first = low <= rest ? 0 : (low - rest + stride - 1) / stride;
  for (std::int64_t i = first; i <= std::min(last, high / stride); ++i) {
    --tries;
    if (tries < 0 || reaches(terms.subspan(1), low - (i * stride), high - (i * stride), tries)) {
      return true;
    }
  }
  return false;
}

// An element of `a` is at a.begin + x, and one of `b` ends at b.end - y, where x and y are sums of
// terms. They share a byte when x + y is close enough to b.end - a.begin.
bool share_a_byte(const Tensor& a, const Tensor& b) {
  std::vector<Term> each;
  add_terms(a, each);
  add_terms(b, each);
  std::ranges::sort(each, std::greater(), &Term::stride);
  std::vector<Term> terms;
  for (const Term& term : each) {
    if (!terms.empty() && terms.back().stride == term.stride) {
      terms.back().last += term.last;
    } else if (term.stride > 0) {
      terms.push_back(term);
    }
  }
  const auto distance = static_cast<std::int64_t>(b.range().end - a.range().begin);
  const auto widths = static_cast<std::int64_t>(size_of(a.dtype) + size_of(b.dtype));
  int tries = 1 << 22;
  return reaches(terms, distance - widths + 1, distance - 1, tries);
}

struct Placed {
  Range range;
  std::size_t index;
  std::uintptr_t reach = 0;  // This is the highest end among this and the earlier destinations.
};

// Sorts the destinations by address, to find those whose bounds intersect a range.
class Destinations {
 public:
  explicit Destinations(std::span<const Tensor> tensors) : tensors_(tensors) {
    placed_.reserve(tensors.size());
    for (std::size_t i = 0; i < tensors.size(); ++i) {
      if (const Range range = tensors[i].range(); !range.empty()) placed_.push_back({range, i});
    }
    const auto begin_of = [](const Placed& each) { return each.range.begin; };
    if (!std::ranges::is_sorted(placed_, {}, begin_of)) std::ranges::sort(placed_, {}, begin_of);
    std::uintptr_t reach = 0;
    for (Placed& each : placed_) {
      are_apart_ = are_apart_ && reach <= each.range.begin;
      each.reach = reach = std::max(reach, each.range.end);
    }
  }

  // Returns true if no two destinations have bounds that intersect.
  [[nodiscard]] bool are_apart() const noexcept { return are_apart_; }

  // Returns the index of a destination other than `itself` that shares a byte with `tensor`.
  [[nodiscard]] std::optional<std::size_t> find_overlap(const Tensor& tensor,
                                                        std::optional<std::size_t> itself) const {
    const Range range = tensor.range();
    auto at = std::ranges::upper_bound(placed_, range.begin, {}, &Placed::reach);
    for (; at != placed_.end() && at->range.begin < range.end; ++at) {
      if (at->index != itself && at->range.intersects(range) &&
          share_a_byte(tensors_[at->index], tensor)) {
        return at->index;
      }
    }
    return std::nullopt;
  }

 private:
  std::span<const Tensor> tensors_;
  std::vector<Placed> placed_;
  bool are_apart_ = true;
};

}  // namespace

bool overlaps_itself(const Tensor& tensor) {
  if (tensor.is_row_major()) return false;
  std::vector<Term> terms;
  add_terms(tensor, terms);
  std::ranges::sort(terms, {}, &Term::stride);
  auto covered = static_cast<std::int64_t>(size_of(tensor.dtype));
  for (const auto& [stride, last] : terms) {
    if (stride < covered) return true;
    covered += stride * last;
  }
  return false;
}

void refuse_overlap(std::span<const Tensor> dst, std::span<const Tensor> src) {
  const Destinations destinations(dst);
  for (std::size_t i = 0; i < dst.size(); ++i) {
    if (overlaps_itself(dst[i])) {
      fail(Kind::invalid, "elements of destination ", i,
           " overlap each other; use a contiguous one");
    }
    if (destinations.are_apart()) continue;
    if (const auto other = destinations.find_overlap(dst[i], i)) {
      fail(Kind::invalid, "destinations ", i, " and ", *other, " overlap");
    }
  }
  if (dst.empty() || src.empty() || dst.front().device != src.front().device) return;
  for (std::size_t i = 0; i < src.size(); ++i) {
    if (const auto other = destinations.find_overlap(src[i], std::nullopt)) {
      fail(Kind::invalid, "source ", i, " overlaps destination ", *other, "; use separate memory");
    }
  }
}

}  // namespace headrace
