#include "storage/posix_file.h"

#include <fcntl.h>
#include <linux/magic.h>
#include <pthread.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/sysmacros.h>
#include <sys/vfs.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <fstream>
#include <iomanip>
#include <mutex>
#include <system_error>
#include <tuple>
#include <utility>

#include "core/fail.h"

namespace headrace {
namespace {

template <typename Call>
auto uninterrupted(const Call& call) {
  auto result = call();
  while (result < 0 && errno == EINTR) result = call();
  return result;
}

bool is_transient(int code) { return code == EIO || code == ESTALE; }

template <typename Call>
auto retried(const Call& call) {
  const auto result = uninterrupted(call);
  return result < 0 && is_transient(errno) ? uninterrupted(call) : result;
}

FileStatus status_from(const struct stat& status) {
  return {status.st_dev, status.st_ino, S_ISREG(status.st_mode),
          static_cast<std::uint64_t>(status.st_size),
          (status.st_mtim.tv_sec * 1'000'000'000) + status.st_mtim.tv_nsec};
}

// The descriptors that a forked child closes.
class OpenFiles {
 public:
  static OpenFiles& all() {
    static auto* const files = new OpenFiles;  // threads may use it during exit
    return *files;
  }

  void add(int descriptor) {
    const std::scoped_lock lock(mutex_);
    descriptors_.push_back(descriptor);
  }

  void remove(int descriptor) {
    const std::scoped_lock lock(mutex_);
    std::erase(descriptors_, descriptor);
  }

 private:
  OpenFiles() {
    const auto in_child = [] {
      for (const int descriptor : all().descriptors_) close(descriptor);
      all().descriptors_.clear();
      all().mutex_.unlock();
    };
    const int code =
        pthread_atfork([] { all().mutex_.lock(); }, [] { all().mutex_.unlock(); }, in_child);
    if (code != 0) throw std::system_error(code, std::generic_category(), "pthread_atfork");
  }

  std::mutex mutex_;
  std::vector<int> descriptors_;
};

}  // namespace

bool is_unsupported(int code) {
  constexpr int enotsupp = 524;  // the kernel's own code, which NFS and Lustre let out
  return code == EINVAL || code == ENOSYS || code == EOPNOTSUPP || code == ENOLCK ||
         code == enotsupp;
}

void fail_on(const Path& path, std::string_view action, int code) {
  throw Error(
      Kind::storage,
      text("cannot ", action, " ", path.native(), ": ", std::generic_category().message(code)),
      code);
}

File::File(const Path& path, int flags) : File(AT_FDCWD, path, path, flags) {}

File::File(const File& folder, const std::string& name, int flags)
    : File(folder.descriptor_, name, folder.path_ / name, flags) {}

File::File(int folder, const Path& name, Path path, int flags) : path_(std::move(path)) {
  const auto open_with = [&](int chosen) {
    return uninterrupted([&] { return openat(folder, name.c_str(), chosen | O_CLOEXEC, 0666); });
  };
  descriptor_ = open_with(flags);
  if (descriptor_ < 0 && (flags & O_DIRECT) != 0 && is_unsupported(errno)) {
    descriptor_ = open_with(flags & ~(O_DIRECT | O_EXCL));  // the refused call may have created it
  }
  if (descriptor_ < 0 && (flags & O_EXCL) == 0 && is_transient(errno)) {
    // By its whole path, since the folder's handle may be the stale one.
    descriptor_ = uninterrupted(
        [&] { return openat(AT_FDCWD, path_.c_str(), (flags & ~O_DIRECT) | O_CLOEXEC, 0666); });
  }
  if (descriptor_ < 0) fail_on(path_, (flags & O_CREAT) != 0 ? "create" : "open", errno);
  OpenFiles::all().add(descriptor_);
}

File::File(File&& other) noexcept
    : birth_(other.birth_),
      path_(std::move(other.path_)),
      descriptor_(std::exchange(other.descriptor_, -1)),
      locked_(other.locked_) {}

File::~File() {
  if (descriptor_ < 0 || birth_.inherited()) return;
  // A child that has just been forked may not have closed its copy yet.
  if (locked_) std::ignore = flock(descriptor_, LOCK_UN);
  OpenFiles::all().remove(descriptor_);
  std::ignore = close(descriptor_);  // a file whose bytes matter is closed by `finish`
}

FileStatus File::status() const {
  struct stat status{};
  if (uninterrupted([&] { return fstat(descriptor_, &status); }) == 0) return status_from(status);
  const int code = errno;
  if (const auto again = is_transient(code) ? status_of(path_) : std::nullopt) return *again;
  fail_on(path_, "inspect", code);
}

std::optional<std::uint64_t> File::size() const {
  const FileStatus found = status();
  return found.is_regular ? std::optional(found.bytes) : std::nullopt;
}

bool File::is_in_place() const {
  bool same = false;
  std::ignore = attempt([&] {
    const auto named = status_of(path_);
    same = named && named->is_same_file(status());
  });
  return same;
}

bool File::is_cached(std::uint64_t offset, std::size_t bytes) const noexcept {
  // Sampled at a few pages. The mapping is never touched, so it reads nothing and cannot fault.
  constexpr std::size_t samples = 3;
  const auto page = static_cast<std::size_t>(getpagesize());
  void* mapped = mmap(nullptr, bytes, PROT_READ, MAP_SHARED, descriptor_,
                      static_cast<off_t>(offset / page * page));
  if (mapped == MAP_FAILED) return false;
  std::size_t found = 0;
  for (std::size_t i = 0; i < samples; ++i) {
    const std::size_t at = bytes * ((2 * i) + 1) / (2 * samples) / page * page;
    unsigned char resident = 0;
    if (mincore(static_cast<std::byte*>(mapped) + at, 1, &resident) == 0) found += resident & 1U;
  }
  std::ignore = munmap(mapped, bytes);
  return 2 * found > samples;
}

bool File::stop_direct_io() const noexcept {
  const int flags = fcntl(descriptor_, F_GETFL);
  return flags >= 0 && fcntl(descriptor_, F_SETFL, flags & ~O_DIRECT) == 0;
}

std::size_t File::read(void* data, std::size_t bytes, std::uint64_t offset) const try {
  return read_once(data, bytes, offset);
} catch (const Error& error) {
  if (!is_transient(error.system_code())) throw;
  // A stale handle stays stale, so the file is opened again if it still has its name.
  std::optional<File> reopened;
  std::ignore = attempt([&] { reopened.emplace(path_, O_RDONLY | O_NONBLOCK); });
  return (reopened ? *reopened : *this).read_once(data, bytes, offset);
}

std::size_t File::read_once(void* data, std::size_t bytes, std::uint64_t offset) const {
  std::size_t done = 0;
  const auto read_rest = [&] {
    return pread(descriptor_, static_cast<char*>(data) + done, bytes - done,
                 static_cast<off_t>(offset + done));
  };
  while (done < bytes) {
    ssize_t count = uninterrupted(read_rest);
    if (count < 0 && errno == EINVAL && stop_direct_io()) count = uninterrupted(read_rest);
    if (count < 0) fail_on(path_, "read", errno);
    if (count == 0) break;
    done += static_cast<std::size_t>(count);
  }
  return done;
}

std::string File::read_start(std::size_t bytes) const {
  std::string content(bytes, '\0');
  content.resize(read(content.data(), bytes, 0));
  return content;
}

void File::write(const void* data, std::size_t bytes, std::uint64_t offset) const {
  std::size_t done = 0;
  const auto write_rest = [&] {
    return pwrite(descriptor_, static_cast<const char*>(data) + done, bytes - done,
                  static_cast<off_t>(offset + done));
  };
  while (done < bytes) {
    ssize_t count = uninterrupted(write_rest);
    if (count < 0 && errno == EINVAL && stop_direct_io()) count = uninterrupted(write_rest);
    if (count <= 0) fail_on(path_, "write", count == 0 ? ENOSPC : errno);
    done += static_cast<std::size_t>(count);
  }
}

void File::reserve(std::uint64_t bytes) const {
  const int result =
      uninterrupted([&] { return fallocate(descriptor_, 0, 0, static_cast<off_t>(bytes)); });
  if (result != 0 && !is_unsupported(errno)) fail_on(path_, "make room for", errno);
}

void File::truncate(std::uint64_t bytes) const {
  if (uninterrupted([&] { return ftruncate(descriptor_, static_cast<off_t>(bytes)); }) != 0) {
    fail_on(path_, "set the size of", errno);
  }
}

void File::sync() const {
  if (uninterrupted([&] { return fsync(descriptor_); }) != 0) fail_on(path_, "sync", errno);
}

void File::finish() {
  sync();
  OpenFiles::all().remove(descriptor_);
  // Linux has closed the file even after EINTR, but then it may not have stored the data.
  if (close(std::exchange(descriptor_, -1)) != 0) fail_on(path_, "close", errno);
}

bool File::is_locked_by_another() const {
  const FileStatus file = status();
  const std::string id =
      text(" ", std::hex, std::setfill('0'), std::setw(2), major(file.device), ":", std::setw(2),
           minor(file.device), ":", std::dec, file.inode, " ");
  std::ifstream locks("/proc/locks");  // each line has the holder's process before the file
  for (std::string line; std::getline(locks, line);) {
    if (line.find(id) != std::string::npos)
      return line.find(text(" ", getpid(), id)) == std::string::npos;
  }
  // A network mount makes a lock of the whole range from ours, and answers for other machines.
  struct flock range{};
  range.l_type = F_WRLCK;
  return fcntl(descriptor_, F_OFD_GETLK, &range) == 0 && range.l_type != F_UNLCK;
}

bool File::try_lock() {
  locked_ = uninterrupted([&] { return flock(descriptor_, LOCK_EX | LOCK_NB); }) == 0;
  if (locked_ || is_unsupported(errno)) return true;  // some cluster mounts have no locks at all
  if (errno != EWOULDBLOCK) fail_on(path_, "lock", errno);
  return false;
}

void make_folder(const Path& path) {
  if (uninterrupted([&] { return mkdir(path.c_str(), 0777); }) != 0) {
    fail_on(path, "create the folder", errno);
  }
}

void make_folders(const Path& path) {
  std::error_code unknown;
  if (is_directory(path, unknown)) return;
  if (path.has_relative_path()) make_folders(path.parent_path());
  try {
    make_folder(path);
  } catch (const Error&) {
    if (!is_directory(path, unknown)) throw;  // else another process was faster
  }
  sync_folder(path.parent_path());
}

void sync_folder(const Path& path) {
  const File folder(path, O_RDONLY | O_DIRECTORY);
  try {
    folder.sync();
  } catch (const Error& error) {
    if (!is_unsupported(error.system_code())) throw;
  }
}

std::vector<std::string> names_in(const Path& folder) {
  std::vector<std::string> names;
  const auto list = [&] {
    names.clear();
    std::error_code error;
    for (std::filesystem::directory_iterator each(folder, error); !error && each != end(each);
         each.increment(error)) {
      names.push_back(each->path().filename());
    }
    errno = error.value();
    return error ? -1 : 0;
  };
  if (retried(list) != 0 && errno != ENOENT) fail_on(folder, "list", errno);
  return names;
}

std::filesystem::file_type type_of(const Path& path) {
  std::error_code error;
  auto type = symlink_status(path, error).type();
  if (is_transient(error.value())) type = symlink_status(path, error).type();
  if (type == std::filesystem::file_type::none) fail_on(path, "inspect", error.value());
  return type;
}

std::optional<FileStatus> status_of(const Path& path) {
  struct stat status{};
  if (retried([&] { return stat(path.c_str(), &status); }) == 0) return status_from(status);
  if (errno == ENOENT || errno == ENOTDIR || errno == ELOOP) return std::nullopt;
  fail_on(path, "inspect", errno);
}

void rename_path(const Path& from, const Path& to) {
  const auto source = status_of(from);
  if (uninterrupted([&] { return std::rename(from.c_str(), to.c_str()); }) == 0) return;
  const int code = errno;
  // NFS sends a request again if its reply was lost, and reports that the second one failed.
  const auto target = status_of(to);
  if (source && target && source->is_same_file(*target) && !status_of(from)) return;
  fail_on(to, text("move ", from.native(), " to"), code);
}

bool exchange_paths(const Path& a, const Path& b) {
  // Some FUSE file systems ignore the request to exchange, and rename one over the other.
  struct statfs system{};
  if (retried([&] { return statfs(b.c_str(), &system); }) != 0) fail_on(b, "inspect", errno);
  if (system.f_type == FUSE_SUPER_MAGIC) return false;
  const int result = uninterrupted(
      [&] { return renameat2(AT_FDCWD, a.c_str(), AT_FDCWD, b.c_str(), RENAME_EXCHANGE); });
  if (result != 0 && !is_unsupported(errno)) fail_on(b, "replace", errno);
  return result == 0;
}

bool remove_path(const Path& path) {
  if (uninterrupted([&] { return std::remove(path.c_str()); }) == 0 || errno == ENOENT) return true;
  if (errno == EBUSY || errno == ENOTEMPTY || errno == EEXIST) return false;
  fail_on(path, "delete", errno);
}

bool remove_tree(const Path& path) {
  if (type_of(path) == std::filesystem::file_type::directory) {
    for (const std::string& name : names_in(path)) remove_tree(path / name);
  }
  return remove_path(path);
}

bool is_deleted_but_open(std::string_view name) {
  return name.starts_with(".nfs") || name.starts_with(".fuse_hidden") ||
         name.starts_with(".smbdelete") || name.starts_with(".__smb");
}

}  // namespace headrace
