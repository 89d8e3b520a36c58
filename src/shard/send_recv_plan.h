// Who sends which box to whom. Each rank works out its own part alone, and they fit together.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <vector>

#include "shard/tiling.h"

namespace headrace::shard {

// Some axes of a mesh, whose ranks are counted row-major.
struct Axes : std::vector<Axis> {
  [[nodiscard]] std::int64_t count() const noexcept;
  [[nodiscard]] std::int64_t index_at(std::int64_t position) const noexcept;
  // What that index adds to a position.
  [[nodiscard]] std::int64_t offset_of(std::int64_t index) const noexcept;
};

// Where the elements are before or after a copy. An axis that cuts nothing is in one of the lists.
struct Distribution {
  Mesh mesh;
  Tiling tiling;
  Axes copies{};
  // Terms that stay terms: the nth along these axes goes to the nth at the other end.
  Axes terms{};
  // Only the first rank along these gets the elements, and the others get zeros.
  Axes zero_filled{};

  [[nodiscard]] Axes cutting() const;
};

// Part of a box of a rank's own piece, on its way to or from `peer`, which may be the rank itself.
struct Transfer {
  int peer;
  std::span<const Span> box;
  Span elements;  // in the box's row-major order
};

class SendRecvPlan {
 public:
  SendRecvPlan(Distribution from, Distribution to, std::size_t element_bytes, int rank);

  // These two are the same on all ranks.
  [[nodiscard]] bool is_local() const noexcept { return is_local_; }
  // About the most bytes that any rank sends or receives.
  [[nodiscard]] std::size_t load() const noexcept { return load_; }

  // Two ranks meet their parcels in the same order. `turn` shifts the choice among replicas, so
  // that the small tensors of a batch do not all come from one.
  using Visit = std::function<void(const Transfer&)>;
  void each_send(std::int64_t rotation, const Visit& visit) const;
  void each_receive(std::int64_t rotation, const Visit& visit) const;

  [[nodiscard]] std::size_t footprint() const noexcept;

 private:
  using Overlaps = std::vector<std::vector<Overlap>>;  // by dimension

  // The replicas that a receiver takes a box from: `ways` of them, from `first` on, in a circle.
  struct Senders {
    std::int64_t first = 0;
    std::int64_t ways = 1;
  };
  [[nodiscard]] Senders senders_to(std::int64_t position, std::int64_t elements,
                                   std::int64_t rotation) const;

  Distribution from_;
  Distribution to_;
  Axes receivers_;  // the axes of `to_` but for its blanks, with the copies last
  std::int64_t replicas_;
  std::int64_t max_ways_;
  std::int64_t min_shared_;
  bool is_local_;
  std::size_t load_;

  std::optional<std::int64_t> as_sender_;  // this rank's positions
  std::optional<std::int64_t> as_receiver_;
  Overlaps sent_;
  Overlaps received_;
};

// The cuts by which `fine` goes on from `coarse`, if each piece of it lies in that of `coarse`.
std::optional<std::vector<std::vector<Cut>>> further_cuts(const Distribution& coarse,
                                                          const Distribution& fine);

std::int64_t elements_in(const Dims& shape) noexcept;

}  // namespace headrace::shard
