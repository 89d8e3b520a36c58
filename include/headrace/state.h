#pragma once

#include <optional>
#include <string>
#include <vector>

#include "headrace/tensor.h"

namespace headrace {

class WriteGuard;

// Where a rank's box lies in a tensor that the ranks share.
struct Portion {
  Dims whole;  // The shape of the whole tensor.
  Dims origin;
  // No other rank holds this box, so it need not be compared with theirs.
  bool sole = false;

  // Returns whether a box of this shape at the origin lies within the whole.
  [[nodiscard]] bool holds(const Dims& shape) const noexcept {
    bool inside = whole.size() == shape.size() && origin.size() == shape.size();
    for (std::size_t axis = 0; inside && axis < shape.size(); ++axis) {
      inside = origin[axis] >= 0 && whole[axis] >= 0 && origin[axis] <= whole[axis] - shape[axis];
    }
    return inside;
  }
};

struct NamedTensor {
  std::string name;
  Tensor tensor;
  // The caller will not write this before Checkpointer::fence, so a save may copy it after the
  // call. Other tensors are copied at the call.
  bool fenced = false;
  // Set this for a shard. A rank lists its boxes of one tensor together, under one name. A rank
  // that has no box lists an empty one.
  std::optional<Portion> portion{};
  // A framework's adapter sets this for a fenced host tensor, because it cannot keep the program
  // from writing early. The guard preserves the values through such a write, and must live as long
  // as the tensor's owner.
  WriteGuard* guard = nullptr;
  // A save looks for NaN in parameters, so that a run that has diverged keeps its last checkpoint
  // without NaN.
  bool parameter = false;
};

// One top-level part of a job's state, such as "model".
struct Entry {
  std::string name;
  std::vector<NamedTensor> tensors{};
  // JSON text for everything that is not a tensor, in the form that docs/format.md defines. If it
  // is empty, Python reads the entry as a plain dict of the tensors.
  std::string tree{};
};

using State = std::vector<Entry>;

}  // namespace headrace
