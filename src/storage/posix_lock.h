#pragma once

#include "storage/posix_file.h"

namespace headrace {

// A DirectoryLock that is an flock on a file in the private folder. It keeps that file and the
// directory open, so that their inodes tell whether the paths still lead to them.
class PosixLock final : public DirectoryLock {
 public:
  static constexpr const char* file_name = "lock";

  PosixLock(const Storage& storage, Path private_folder);

  void refuse_replaced() const override;
  [[nodiscard]] bool is_held() const override;
  bool renew() override;

 private:
  void acquire();

  const Storage& storage_;
  Path private_folder_;
  Path path_;
  std::unique_ptr<PosixFile> directory_;
  std::unique_ptr<PosixFile> lock_;
  bool has_stable_inodes_ = true;  // some mounts number a file anew at each look
};

}  // namespace headrace
