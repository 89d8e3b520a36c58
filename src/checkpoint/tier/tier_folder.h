// Where a node keeps the steps of one directory, and what it has there.
//
// The folder is `<local>/<name>-<hash of the directory's path>/<identity>`. The identity is a
// random number that the directory holds, so a directory that is deleted and begun again gets
// another folder. Inside, the steps are ordinary ones, but have only the files of this node's
// ranks.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <tuple>
#include <vector>

#include "storage/storage.h"

namespace headrace {

// Returns 16 random hexadecimal digits.
std::string random_name();

// Names a directory on the nodes. Rank 0 reads it, and sends it to the other ranks.
struct DirectoryKey {
  std::string name;
  std::string identity;  // This is empty if the directory has none.

  static DirectoryKey of(const Path& directory);
  // Stores the identity, unless the directory has one. The caller must hold its lock.
  void store_in(const Path& directory) const;

  // Returns the tier folder under `local`, or all that earlier directories at this path have left
  // if there is no identity.
  [[nodiscard]] std::vector<Path> folders_in(const Path& local) const;
  // Returns the tier folders of the earlier directories that still hold steps.
  [[nodiscard]] std::vector<Path> earlier_folders_in(const Path& local) const;

  static auto fields(auto& self) { return std::tie(self.name, self.identity); }
};

// What a node has learnt about a step since its commit. A mark is an empty folder in the private
// folder. It is not synced, since no step depends on one to be whole.
enum class StepMark : std::uint8_t {
  committed,  // Every node has committed its part.
  copied,     // The step has been committed in the directory.
  damaged,    // The copy has found damage on some node.
};

Path mark_path(const Path& folder, StepMark mark, std::int64_t sequence);
// Returns the sequence in the name of a mark, or 0 if the name is anything else.
std::int64_t marked_sequence(std::string_view name);

// One node's part of a step.
struct NodeStep {
  std::string folder;
  std::int64_t step = 0;
  // The text of a manifest with only the summary. If it is empty, `damage` says why.
  std::string summary{};
  std::string damage{};
  std::vector<std::uint8_t> has_file{};  // One for each file of the manifest.
  bool committed = false;
  bool copied = false;
  bool damaged = false;
  bool pinned = false;

  static auto fields(auto& self) {
    return std::tie(self.folder, self.step, self.summary, self.damage, self.has_file,
                    self.committed, self.copied, self.damaged, self.pinned);
  }
};

// Lists the steps of tier folders. A writer may be changing them.
std::vector<NodeStep> steps_on_node(const std::vector<Path>& folders);

}  // namespace headrace
