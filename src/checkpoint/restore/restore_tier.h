#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "checkpoint/coordinator/coordinator.h"
#include "checkpoint/repository/catalog.h"
#include "checkpoint/restore/checkpoint_source.h"

namespace headrace {

// Shows one restore the steps on the nodes' own disks, beside those of the directory. All ranks
// call the members that take a coordinator.
class RestoreTier {
 public:
  // What rank 0 chooses from.
  struct Listing {
    std::vector<StepInfo> steps;  // The whole steps of both places, as Catalog orders them.
    std::int64_t newest = 0;      // The highest sequence of any step, whole or not.
    std::vector<std::string> warnings{};
  };
  using Opener = std::function<std::unique_ptr<CheckpointSource>()>;

  virtual ~RestoreTier() = default;

  // Lists both places again. Throws if neither has a whole step, but the nodes show that this is
  // not a first run.
  virtual void survey(Coordinator& coordinator) = 0;
  [[nodiscard]] virtual const Listing& listing() const = 0;

  // Returns how this rank opens a listed step, or null if all ranks read it from the directory.
  virtual Opener locate(std::int64_t sequence, Coordinator& coordinator) = 0;
  // Leaves the nodes' files of a step out of later surveys, because they could not be read.
  virtual void reject(std::int64_t sequence, const Error& damage) = 0;
};

}  // namespace headrace
