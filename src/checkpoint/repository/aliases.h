#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "checkpoint/repository/step_folders.h"

namespace headrace {

// The file, attached to a step, that lists the aliases that it was saved with.
inline constexpr const char* aliases_file_name = "lightning.json";

// Maintains the symbolic links that give steps Lightning's file names.
//
// A step with no alias is not always garbage, since a copy of the directory may have left the links
// out. So a step is marked in the private folder while its aliases change, and only a marked step
// is deleted for having none. A mark that a kill leaves is dealt with after the next commit.
class Aliases {
 public:
  // `root` is a directory of the `steps` format.
  explicit Aliases(const Path& root);

  // Returns the aliases that the step was saved with, or none if its record of them is unreadable.
  [[nodiscard]] std::optional<std::vector<Path>> first_aliases(std::int64_t step) const;
  // Returns whether one of those, or any link in the directory, still leads to the step.
  [[nodiscard]] bool has_alias(std::int64_t step) const;
  // Returns whether the step was saved with aliases. Other steps are never deleted for having none.
  [[nodiscard]] bool takes_aliases(std::int64_t step) const;
  // Returns whether `name` is a copy of a step in an alias's place, as `scp -r` and `cp -L` leave
  // it.
  [[nodiscard]] bool is_copy(const Path& name) const;
  // Throws if the name is taken by a folder that an alias may not replace.
  void check_name(const Path& name) const;

  // A failure to mark or unmark is ignored, since it costs only disk space.
  void mark(std::int64_t step) const;
  void unmark(std::int64_t step) const;
  [[nodiscard]] std::vector<std::int64_t> marked() const;

  // Points the names at `target`, each atomically and durably, and then removes the others. It
  // marks the steps that they led to.
  void update(const AliasUpdate& update, const Path& target, StepFolders& folders) const;

 private:
  [[nodiscard]] Path folder_of(std::int64_t step) const;
  [[nodiscard]] Path mark_of(std::int64_t step) const;
  [[nodiscard]] std::optional<std::int64_t> step_behind(const Path& name) const;
  void point(const Path& name, const Path& target, StepFolders& folders) const;

  const Storage& storage_;
  Path root_;  // Every link in it is resolved.
};

}  // namespace headrace
