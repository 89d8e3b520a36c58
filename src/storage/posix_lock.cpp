#include "storage/posix_lock.h"

#include <fcntl.h>

#include <cerrno>
#include <tuple>
#include <utility>

#include "checkpoint/repository/unlisted.h"
#include "core/fail.h"
#include "storage/mount.h"

namespace headrace {
namespace {

constexpr const char* lock_name = "lock";

}  // namespace

DirectoryLock::DirectoryLock(Path directory, Path private_path)
    : path_(std::move(directory)), private_path_(std::move(private_path)) {
  acquire();
}

void DirectoryLock::acquire() {
  refuse_dangling_link(path_);
  refuse_unsafe_mount(path_);
  make_folders(private_path_);
  File directory(path_, O_RDONLY | O_DIRECTORY);
  File lock(private_path_ / lock_name, O_RDWR | O_CREAT);
  if (!lock.try_lock()) {
    throw Error(Kind::storage,
                text("another writer holds ", path_.native(),
                     "; close it, or save to another directory. If its machine has died and the "
                     "lock stays, delete ",
                     lock.path().native()),
                EBUSY);
  }
  has_stable_inodes_ = directory.is_in_place() && lock.is_in_place();
  directory_.emplace(std::move(directory));
  lock_.emplace(std::move(lock));
}

void DirectoryLock::refuse_replaced() const {
  if (!has_stable_inodes_ || directory_->is_in_place() || !status_of(path_)) return;
  throw Error(Kind::storage,
              text(path_.native(),
                   " was replaced by another folder while this job held it, so the "
                   "job will not save there; move the old folder back, or make a new checkpointer"),
              ESTALE);
}

bool DirectoryLock::is_held() const { return !has_stable_inodes_ || lock_->is_in_place(); }

bool DirectoryLock::renew() {
  refuse_replaced();
  if (is_held()) return false;
  const bool had_gone = !status_of(path_);
  acquire();
  return had_gone;
}

bool DirectoryLock::is_taken(const Path& private_path) {
  bool taken = false;
  // A reader may have no right to the lock's file, and does not need it.
  std::ignore = attempt([&] {
    taken = File(private_path / lock_name, O_RDONLY | O_NONBLOCK).is_locked_by_another();
  });
  return taken;
}

}  // namespace headrace
