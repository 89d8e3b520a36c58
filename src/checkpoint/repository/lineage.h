// How checkpoints descend from one another. A run is all that descends from one first commit. Its
// head is its newest commit, and a checkpoint that the head does not continue is abandoned.
#pragma once

#include <cstdint>
#include <map>

#include "checkpoint/format/manifest.h"

namespace headrace {

// What a checkpoint that continues this one records. It ends with the checkpoint itself.
History history_of(const StepMetadata& checkpoint);

// The run that a checkpoint, or a history that is not empty, belongs to.
std::int64_t run_of(const StepMetadata& checkpoint);
std::int64_t run_of(const History& history);

// Finds the head of each run among the checkpoints that it is given.
class Heads {
 public:
  void add(const StepMetadata& checkpoint);
  [[nodiscard]] bool abandons(const StepMetadata& checkpoint) const;

 private:
  std::map<std::int64_t, StepMetadata> by_run_;
};

}  // namespace headrace
