#pragma once

#include <cstdint>
#include <memory>
#include <mutex>
#include <string_view>
#include <vector>

#include "checkpoint/repository/repository.h"
#include "checkpoint/tier/tier_folder.h"

namespace headrace {

// What rank 0 wants the nodes to do, after a commit or a copy.
struct NodeUpdate {
  std::vector<CheckpointId> kept{};      // If this is not empty, every other step is removed.
  std::vector<CheckpointId> removed{};   // These are removed in any case.
  std::vector<std::int64_t> copied{};    // The sequences of the steps that are in the directory.
  std::vector<std::int64_t> unpinned{};  // The steps whose pins have moved to the directory.

  static auto fields(auto& self) {
    return std::tie(self.kept, self.removed, self.copied, self.unpinned);
  }
};

// The writer's side of a node's tier folder. Of the ranks that share the folder, only the lowest,
// its leader, holds the lock and changes steps. On the others, the calls that do so do nothing. It
// is thread-safe, because saves and the copy both use it.
class NodeRepository {
 public:
  // Takes the folder's lock if this rank leads, and holds it until `close`.
  void open(const Path& root, bool leads);
  void close() noexcept;

  [[nodiscard]] Path root() const;
  [[nodiscard]] Path path_of(std::int64_t step) const;
  [[nodiscard]] bool leads() const;

  // Makes a temporary folder, and returns its path within the root.
  Path begin(std::int64_t step);
  // `metadata` is the content of the metadata file, or empty.
  void commit(const Path& temporary, std::int64_t step, std::string_view manifest,
              std::string_view metadata);
  // Ends the save that `begin` started, and deletes what it and `apply` have left.
  void end_save();

  void mark(StepMark mark, std::int64_t sequence);
  [[nodiscard]] std::vector<std::int64_t> pinned_steps() const;
  // A pinned step stays. The files of the others go at the next `end_save` or `collect_garbage`.
  void apply(const NodeUpdate& update);
  // This does nothing during a save, whose folder it would take for garbage.
  void collect_garbage();
  // Deletes a step at once, even if it has a pin. Returns whether the node had it.
  bool remove(std::int64_t step);

 private:
  // The caller of these must hold the mutex.
  [[nodiscard]] std::vector<std::int64_t> step_numbers() const;
  void add_mark(StepMark mark, std::int64_t sequence) const;
  void keep_only(const std::vector<CheckpointId>& kept);

  mutable std::mutex mutex_;
  Path root_;
  std::unique_ptr<Repository> repository_;  // Only the leader has one.
  bool is_saving_ = false;
  // This guards `root_` and the pointer in `repository_` too, for the calls that must not wait for
  // a deletion.
  mutable std::mutex root_mutex_;
};

}  // namespace headrace
