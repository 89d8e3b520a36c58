#pragma once

#include <cstdint>
#include <memory>
#include <string_view>

#include "checkpoint/repository/name_format.h"
#include "storage/storage.h"

namespace headrace {

// The commit protocol on a store with atomic renames. A step enters and leaves the directory by one
// rename each. It is built and deleted in the private folder, which the next writer clears after a
// kill. Every call blocks, and only the const members may run beside another call.
class StepFolders {
 public:
  // Creates the directory if need be, and holds its lock until destroyed.
  StepFolders(const Path& root, NameFormat names);

  [[nodiscard]] DirectoryLock& lock() const noexcept { return *lock_; }
  // Throws if the directory has been replaced, or if `step` is another tool's checkpoint there.
  void check_target(std::int64_t step) const;

  // Makes an empty temporary folder to write a step into. No folder has had its name, so a rank
  // that sees it sees this directory, and another writer cannot mistake it for its own.
  Path begin(std::int64_t step);
  // Makes a complete, synced folder the checkpoint of `step`, durably, replacing any other.
  void commit(const Path& temporary, std::int64_t step);

  // Takes a step out of the directory, and returns where it now is. The next `collect_garbage`
  // deletes its files, or puts it back if it has a pin.
  Path remove(std::int64_t step);
  // Like `remove`, but returns false and changes nothing for a link to another run's step, or for a
  // folder that is in use.
  bool remove_if_possible(std::int64_t step);
  // Takes any other folder out of the directory, to be deleted with all that it holds.
  void discard(const Path& folder);

  // Deletes removed steps and unfinished saves. Files that we did not write go back, and those that
  // a reader on a network mount still has open wait for a later call.
  void collect_garbage();

 private:
  [[nodiscard]] Path folder_of(std::int64_t step) const { return root_ / names_.folder_name(step); }
  [[nodiscard]] Path unused_path(const Path& path) const;
  [[nodiscard]] Path removal_path(std::int64_t step) const;
  [[nodiscard]] bool is_step(const Path& folder) const;
  void refuse_without_lock() const;
  void replace(const Path& temporary, std::int64_t step);
  void finish_replacements();
  bool put_back_if_pinned(const Path& folder, std::int64_t step);
  void delete_files(const Path& folder, std::int64_t step);

  const Storage& storage_;
  Path root_;
  NameFormat names_;
  Path private_;
  std::unique_ptr<DirectoryLock> lock_;
};

}  // namespace headrace
