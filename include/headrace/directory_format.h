// How a directory holds its checkpoints, and what the trainers' formats add to a save.
#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

namespace headrace {

enum class DirectoryFormat : std::uint8_t {
  // Folders named step-N. Deleting one leaves the files that the user has put there.
  steps,
  // The Hugging Face Trainer's folders, named checkpoint-N. The stock Trainer's count too, a folder
  // is deleted with all that it holds, and `Keep::last` limits the number of all folders.
  hugging_face,
};

// Changes the symbolic links through which Lightning names steps. A step that was saved with
// aliases is deleted when the last of them is removed or replaced.
struct AliasUpdate {
  // The absolute paths that are to become links to the step.
  std::vector<std::filesystem::path> names{};
  // The absolute paths of links to remove, once the new ones are durable.
  std::vector<std::filesystem::path> removed{};
};

class LateFiles;

struct CommitOptions {
  // Files that the manifest does not list, so that users may delete them. They may be in
  // subfolders.
  std::map<std::string, std::string> unlisted_files{};
  // A step that retention spares after this commit, such as the Trainer's best.
  std::optional<std::int64_t> protected_step{};
  AliasUpdate aliases{};
  // Files that are supplied after the call to `save`. The commit waits for them.
  std::shared_ptr<const LateFiles> late_files{};
};

}  // namespace headrace
