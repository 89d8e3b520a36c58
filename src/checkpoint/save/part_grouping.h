// Cuts the tensors that are in no part into new parts. Tensors that are likely to change together
// share one, since a change to any of them rewrites it.
#pragma once

#include <cstddef>
#include <memory>
#include <vector>

#include "checkpoint/save/reuse_history.h"

namespace headrace {

// A part of the step that is being saved.
struct PlannedPart {
  Part part;
  std::size_t file = 0;                  // The file of the whole plan that its tensors are from.
  std::vector<std::size_t> positions{};  // Its tensors, among the items of that plan.
  std::size_t bytes = 0;
  std::shared_ptr<PartCopy> source{};  // The copy to reuse. If this is null, the part is written.
};

struct LooseTensor {
  std::size_t position;
  std::size_t file;
  std::size_t bytes;
  const TensorHistory* history;
};

// The size and the number of the parts of one set of files.
struct PartLimits {
  // `bytes` is the size of all the tensors that are in parts.
  PartLimits(std::size_t bytes, int ranks);

  std::size_t target_bytes;
  std::size_t most_parts;
};

// Adds unnamed parts for `loose`. While there are then more than `most`, it joins small parts, old
// ones too.
void group_into_parts(std::vector<LooseTensor> loose, std::size_t target_bytes, std::size_t most,
                      std::vector<PlannedPart>& parts);

}  // namespace headrace
