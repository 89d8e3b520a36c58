// Cuts an optimizer's step into pieces, and places their state in a ring of device memory.
#pragma once

#include <cstddef>
#include <optional>
#include <vector>

namespace headrace {

struct ParameterState {
  std::vector<std::size_t> tensors;  // These are the sizes of the tensors that are on the host.
  std::size_t new_bytes = 0;         // The step is expected to create this much more.
};

struct StatePiece {
  // The piece updates the parameters [begin, end).
  std::size_t begin = 0;
  std::size_t end = 0;
  std::vector<std::size_t> offsets;  // These place its parameters' tensors in the ring, in order.
  // The piece may be fetched once this many pieces have been updated, and their offloads queued.
  // Pieces with 0 can be fetched before the step.
  std::size_t fetch_after = 0;
};

struct StatePlan {
  std::vector<StatePiece> pieces;
  std::size_t ring_bytes = 0;
};

// Plans a step that takes the parameters in order. The ring has `ring_bytes`, or by default about a
// fifth of the state, but grows to hold the largest piece. A step waits for the link to carry the
// state less one ring, since one ring is fetched before it and one drains after it. Pieces are
// filled to `least_piece_bytes` or more, unless `ring_bytes` is too small for two of those.
StatePlan plan_state(const std::vector<ParameterState>& parameters,
                     std::optional<std::size_t> ring_bytes, std::size_t least_piece_bytes);

}  // namespace headrace
