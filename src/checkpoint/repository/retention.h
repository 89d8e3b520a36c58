#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "checkpoint/repository/catalog.h"
#include "checkpoint/repository/warnings.h"
#include "headrace/keep.h"

namespace headrace {

// Throws if a count is below 1.
void validate(const Keep& keep);

// Returns the newest checkpoint whose parameters have no NaN and that is not known to be damaged:
// in the history of `head` if that has one, and otherwise in any. `listed` is in commit order.
const StepInfo* last_good(const std::vector<StepInfo>& listed, const StepMetadata& head);

struct RetentionPolicy {
  std::optional<Keep> keep{};  // By default nothing is deleted.
  // Whether the job may replace and delete the steps of other runs than its own.
  bool overwrite = false;
  // Whether `Keep::last` limits the number of all folders, as the Hugging Face Trainer's
  // save_total_limit does. Damaged and unfinished ones then go first, and protected ones count.
  bool limits_all_folders = false;

  // Returns the steps to delete after the commit of `head`. Without `limits_all_folders`, a step
  // whose manifest is damaged is neither counted nor deleted, since its run is unknown.
  [[nodiscard]] std::vector<std::int64_t> expired(const std::vector<StepInfo>& listed,
                                                  const StepMetadata& head,
                                                  std::optional<std::int64_t> protected_step,
                                                  PendingWarnings& warnings) const;
};

}  // namespace headrace
