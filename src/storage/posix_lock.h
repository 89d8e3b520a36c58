#pragma once

#include <optional>

#include "storage/posix_file.h"

namespace headrace {

// Keeps other writers out of a directory, and notices when the directory's path has come to lead
// elsewhere. Every call blocks. The const members may be called from several threads at once.
class DirectoryLock {
 public:
  // Creates the directory and its private folder, and takes the lock in that. Throws if another
  // writer holds it, or if the mount cannot hold checkpoints.
  DirectoryLock(Path directory, Path private_path);

  // Throws if the path now leads to another directory than the one that was locked.
  void refuse_replaced() const;
  // False once the lock's file, or the whole directory, has been moved or deleted.
  [[nodiscard]] bool is_held() const;
  // Takes the lock again in that case, unless another directory has taken the path. Gives true if
  // the directory itself had gone, and had to be made again.
  bool renew();

  // Gives up the lock, as the destructor does. No other member may be called afterwards.
  void release() noexcept { lock_.reset(); }

  // Whether another process holds the lock in this private folder. It does not take the lock.
  static bool is_taken(const Path& private_path);

 private:
  void acquire();

  Path path_;
  Path private_path_;
  std::optional<File> directory_;
  std::optional<File> lock_;
  bool has_stable_inodes_ = true;  // some mounts number a file anew at each look
};

}  // namespace headrace
