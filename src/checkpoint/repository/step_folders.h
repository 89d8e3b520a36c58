#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

#include "checkpoint/repository/catalog.h"
#include "storage/posix_file.h"
#include "storage/posix_lock.h"

namespace headrace {

// The writer's side of a checkpoint directory. Folders enter and leave it by one rename each; they
// are built and taken apart in a hidden workshop, which the next writer clears after a kill.
// Every call blocks. `list` and the const members may run beside `sweep`, and no others at once.
class Directory {
 public:
  // Creates the directory if need be, and holds its lock until destroyed.
  explicit Directory(const Path& root);

  std::vector<Listed> list() { return catalog_.list(); }

  // Throws if the directory has been replaced, or if `step` is another tool's checkpoint there.
  void check_target(std::int64_t step) const;
  [[nodiscard]] bool needs_renewal() const { return !lock_.is_held(); }
  // Takes the lock again if its file has gone. Gives true if the whole directory had.
  bool renew_lock() { return lock_.renew(); }
  // A new, empty folder to write a step into. It has a name that no folder has had, so another rank
  // that sees it sees this directory, and another writer cannot mistake it for its own.
  Path begin(std::int64_t step);
  // Makes a complete, synced folder the checkpoint of `step`, durably, replacing any other.
  void commit(const Path& staged, std::int64_t step);

  // Takes a checkpoint out of the directory; its files go at the next sweep.
  void retire(std::int64_t step);
  // The same, but it leaves a link to another run's checkpoint, and a folder that is in use.
  void retire_if_possible(std::int64_t step);

  // Deletes retired checkpoints and unfinished saves. Files that we did not write go back, and
  // those that a reader on a network mount still has open wait for a later sweep.
  void sweep();

 private:
  [[nodiscard]] Path vacancy(std::string_view prefix, std::int64_t step) const;
  void refuse_without_lock() const;
  void replace(const Path& staged, std::int64_t step);
  void finish_replacements();
  void dismantle(const Path& folder, std::int64_t step);

  Path root_;
  Path workshop_;
  DirectoryLock lock_;
  Catalog catalog_;
};

// Call after the commit of `head` into a directory that now holds `listed`. If the commit began a
// rollback, this stores that fact in the directory's private folder: see `rollback_name`.
void record_rollback(const Path& private_path, const Summary& head,
                     const std::vector<Listed>& listed);

}  // namespace headrace
