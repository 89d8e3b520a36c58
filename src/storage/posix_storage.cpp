// The Storage of local disks and mounted file systems.
#include <dirent.h>
#include <fcntl.h>
#include <linux/magic.h>
#include <sys/stat.h>
#include <sys/vfs.h>
#include <unistd.h>

#include <cstdio>
#include <system_error>
#include <tuple>

#include "base/errors.h"
#include "storage/mount.h"
#include "storage/posix_lock.h"
#include "storage/url.h"

namespace headrace {
namespace {

class PosixStorage final : public Storage {
 public:
  std::vector<std::string> list(const Path& folder) const override {
    std::vector<std::string> names;
    const auto read_names = [&] {
      names.clear();
      // A directory_iterator would build and parse a whole path for each name.
      std::unique_ptr<DIR, int (*)(DIR*)> stream(opendir(folder.c_str()), closedir);
      while (stream) {
        errno = 0;
        const dirent* const entry = readdir(stream.get());
        if (entry == nullptr) break;
        const std::string_view name = entry->d_name;
        if (name != "." && name != "..") names.emplace_back(name);
      }
      const int code = errno;
      stream.reset();
      errno = code;
      return code == 0 ? 0 : -1;
    };
    if (retried(read_names) != 0 && errno != ENOENT) fail_on(folder, "list", errno);
    return names;
  }

  FileType type(const Path& path) const override {
    std::error_code error;
    FileType found = symlink_status(path, error).type();
    if (is_transient(error.value())) found = symlink_status(path, error).type();
    if (found == FileType::none) fail_on(path, "inspect", error.value());
    return found;
  }

  std::optional<FileStatus> status(const Path& path) const override { return posix_status(path); }

  Path resolve(const Path& path) const override {
    std::error_code error;
    const Path resolved = weakly_canonical(path, error);
    return error ? path : resolved;  // a loop of links leads no further
  }

  std::unique_ptr<Folder> open_folder(const Path& path) const override {
    return std::make_unique<PosixFile>(path, O_RDONLY | O_DIRECTORY);
  }

  std::unique_ptr<RandomAccessFile> open(const Path& path) const override {
    return std::make_unique<PosixFile>(path, O_RDONLY | O_NONBLOCK);
  }

  std::unique_ptr<WritableFile> create(const Path& path, std::uint64_t bytes,
                                       Io io) const override {
    auto file = std::make_unique<PosixFile>(
        path, O_WRONLY | O_CREAT | O_EXCL | (io == Io::direct ? O_DIRECT : 0));
    // A direct write of the last bytes is padded.
    const std::uint64_t unit = io == Io::direct ? io_alignment : 1;
    if (bytes > 0) file->reserve((bytes + unit - 1) / unit * unit);
    return file;
  }

  void make_folder(const Path& path) const override {
    if (uninterrupted([&] { return mkdir(path.c_str(), 0777); }) != 0) {
      fail_on(path, "create the folder", errno);
    }
  }

  void make_link(const Path& path, const Path& target) const override {
    if (uninterrupted([&] { return symlink(target.c_str(), path.c_str()); }) != 0) {
      fail_on(path, "create the symbolic link", errno);
    }
  }

  bool duplicate(const Path& from, const Path& to) const override {
    const int result = uninterrupted(
        [&] { return linkat(AT_FDCWD, from.c_str(), AT_FDCWD, to.c_str(), AT_SYMLINK_FOLLOW); });
    const int code = errno;
    if (result == 0) return true;
    // NFS sends a request again if its reply was lost, and reports that the second one failed.
    const auto source = status(from);
    const auto target = status(to);
    if (source && target && source->is_same_file(*target)) return true;
    // EPERM means a file system without links, or another user's file. EMLINK is too many links.
    if (is_unsupported(code) || code == EPERM || code == EMLINK || code == EXDEV) return false;
    fail_on(to, text("link ", from.native(), " as"), code);
  }

  void rename(const Path& from, const Path& to) const override {
    const auto source = status(from);
    if (uninterrupted([&] { return std::rename(from.c_str(), to.c_str()); }) == 0) return;
    const int code = errno;
    // NFS sends a request again if its reply was lost, and reports that the second one failed.
    const auto target = status(to);
    if (source && target && source->is_same_file(*target) && !status(from)) return;
    if (!is_unsupported(code) && code != EXDEV)
      fail_on(to, text("move ", from.native(), " to"), code);
    throw Error(Kind::storage,
                text(describe_mount(to.parent_path()), " cannot rename ", from.native(), " to ",
                     to.native(), " (", std::generic_category().message(code),
                     "), and a checkpoint "
                     "is committed by a rename; save to a local disk, NFS or Lustre"),
                code);
  }

  bool exchange(const Path& a, const Path& b) const override {
    // Some FUSE file systems ignore the request to exchange, and rename one over the other.
    struct statfs system{};
    if (retried([&] { return statfs(b.parent_path().c_str(), &system); }) != 0)
      fail_on(b, "inspect", errno);
    if (system.f_type == FUSE_SUPER_MAGIC) return false;
    const int result = uninterrupted(
        [&] { return renameat2(AT_FDCWD, a.c_str(), AT_FDCWD, b.c_str(), RENAME_EXCHANGE); });
    if (result != 0 && !is_unsupported(errno)) fail_on(b, "replace", errno);
    return result == 0;
  }

  bool remove(const Path& path) const override {
    if (uninterrupted([&] { return std::remove(path.c_str()); }) == 0 || errno == ENOENT)
      return true;
    if (errno == EBUSY || errno == ENOTEMPTY || errno == EEXIST) return false;
    fail_on(path, "delete", errno);
  }

  void sync_folder(const Path& path) const override {
    const PosixFile folder(path, O_RDONLY | O_DIRECTORY);
    try {
      folder.sync();
    } catch (const Error& error) {
      if (!is_unsupported(error.system_code())) throw;  // some mounts cannot sync a folder
    }
  }

  std::unique_ptr<DirectoryLock> lock(const Path& private_folder) const override {
    return std::make_unique<PosixLock>(*this, private_folder);
  }

  bool is_locked(const Path& private_folder) const override {
    bool locked = false;
    // A reader may have no right to the lock's file, and does not need it.
    std::ignore = attempt([&] {
      locked = PosixFile(private_folder / PosixLock::file_name, O_RDONLY | O_NONBLOCK)
                   .is_locked_by_another_process();
    });
    return locked;
  }

  WriteParallelism write_parallelism(const Path& directory) const override {
    return write_parallelism_at(directory);
  }
};

}  // namespace

const Storage& storage_for(const Path& path) {
  if (is_url(path)) return storage_for_url(path);
  static const auto* const posix = new PosixStorage;  // threads may use it during exit
  return *posix;
}

}  // namespace headrace
