// Lists the steps of a directory. Any number of readers may do so while a writer changes it.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <unordered_map>
#include <utility>
#include <vector>

#include "checkpoint/repository/name_format.h"
#include "checkpoint/repository/step_reading.h"

namespace headrace {

struct StepInfo {
  std::int64_t step = 0;
  Path folder;
  // This is null if the step is damaged or unfinished.
  std::shared_ptr<const StepMetadata> summary{};
  std::string damage{};
  bool abandoned = false;  // A rollback has abandoned the step.
  // The stock Hugging Face Trainer wrote the step, so its metadata is inferred.
  bool is_stock = false;
};

// Returns the sequence of the newest commit among these, or 0 if there is none.
std::int64_t newest_sequence(const std::vector<StepInfo>& listed);

// Sets `abandoned` on checkpoints that lie in `directory`, under any names.
void mark_abandoned(const Path& directory, std::vector<StepInfo>& listed);

class Catalog {
 public:
  Catalog(Path root, NameFormat names) : root_(std::move(root)), names_(names) {}

  // Returns the steps in commit order, after those that have no summary. A manifest is read again
  // only if it has changed.
  std::vector<StepInfo> list() { return list_steps(true); }
  // The same for a caller that has only just listed the steps. It finds the folders that have come
  // or gone, but does not ask again whether the other manifests have changed.
  std::vector<StepInfo> list_again() { return list_steps(false); }
  // Call this when a step's folder has been replaced.
  void forget(std::int64_t step) { known_.erase(names_.folder_name(step)); }

 private:
  struct Known {
    Path manifest;
    FileStatus status;
    StepInfo info;
  };

  std::vector<StepInfo> list_steps(bool checks_known);
  // Returns nothing if a folder moved meanwhile, since its successor may then have been missed.
  std::optional<std::vector<StepInfo>> try_to_list(bool checks_known,
                                                   std::set<std::string>& suspects);
  void prefetch_manifests(const std::vector<std::string>& names, bool checks_known) const;
  [[nodiscard]] StepMetadata summary_in(const Folder& folder, std::int64_t step) const;

  Path root_;
  NameFormat names_;
  std::unordered_map<std::string, Known> known_;
};

}  // namespace headrace
