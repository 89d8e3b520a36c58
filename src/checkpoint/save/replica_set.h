#pragma once

#include <cstddef>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "checkpoint/save/dedup.h"
#include "checkpoint/save/fingerprints.h"
#include "checkpoint/save/save_plan.h"
#include "headrace/checkpointer.h"

namespace headrace {

// The tensors of a save that other ranks may hold too. They must keep their values until the ranks
// have compared them, and have decided who writes which.
class ReplicaSet {
 public:
  // Copies the tensors that the caller may change, if they are small in total, and points `plan` at
  // the copies.
  ReplicaSet(SavePlan& plan, std::span<const DeviceUse> uses, std::optional<std::size_t> budget);

  // Returns the indices of these tensors in the plan.
  [[nodiscard]] const std::vector<std::size_t>& indices() const noexcept { return indices_; }
  // Returns the deadline by which the tensors must have been read.
  [[nodiscard]] CopyDeadline deadline() const noexcept { return deadline_; }
  [[nodiscard]] const std::shared_ptr<const void>& copies() const noexcept { return copies_.owner; }

  // Reads the tensors and returns their identities, followed by those of the attached files.
  [[nodiscard]] RankReplicas replica_ids(const SavePlan& plan,
                                         const std::map<std::string, std::string>& files) const;

 private:
  void copy(std::span<WriteItem* const> unguarded, std::size_t bytes,
            std::span<const Stream> streams, const SavePlan& plan);

  std::vector<std::size_t> indices_;
  CopyDeadline deadline_ = CopyDeadline::any_time;
  Tensor copies_;
  std::vector<Task> copying_;
  std::optional<Fingerprints> fingerprints_;
};

}  // namespace headrace
