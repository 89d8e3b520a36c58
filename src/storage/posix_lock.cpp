#include "storage/posix_lock.h"

#include <fcntl.h>

#include <cerrno>
#include <utility>

#include "base/errors.h"
#include "storage/mount.h"

namespace headrace {

PosixLock::PosixLock(const Storage& storage, Path private_folder)
    : storage_(storage),
      private_folder_(std::move(private_folder)),
      path_(private_folder_.parent_path()) {
  acquire();
}

void PosixLock::acquire() {
  storage_.refuse_dangling_link(path_);
  refuse_unsafe_mount(path_);
  storage_.make_folders(private_folder_);
  auto directory = std::make_unique<PosixFile>(path_, O_RDONLY | O_DIRECTORY);
  auto lock = std::make_unique<PosixFile>(private_folder_ / file_name, O_RDWR | O_CREAT);
  if (!lock->try_lock()) {
    throw Error(Kind::storage,
                text("another writer holds ", path_.native(),
                     "; close it, or save to another directory. If its machine has died and the "
                     "lock stays, delete ",
                     lock->path().native()),
                EBUSY);
  }
  has_stable_inodes_ = directory->is_in_place() && lock->is_in_place();
  directory_ = std::move(directory);
  lock_ = std::move(lock);
}

void PosixLock::refuse_replaced() const {
  if (!has_stable_inodes_ || directory_->is_in_place() || !storage_.status(path_)) return;
  throw Error(Kind::storage,
              text(path_.native(),
                   " was replaced by another folder while this job held it, so the "
                   "job will not save there; move the old folder back, or make a new checkpointer"),
              ESTALE);
}

bool PosixLock::is_held() const { return !has_stable_inodes_ || lock_->is_in_place(); }

bool PosixLock::renew() {
  refuse_replaced();
  if (is_held()) return false;
  const bool had_gone = !storage_.status(path_);
  acquire();
  return had_gone;
}

}  // namespace headrace
