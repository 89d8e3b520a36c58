#include "storage/posix_file.h"

#include <fcntl.h>
#include <pthread.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/sysmacros.h>
#include <unistd.h>

#include <cerrno>
#include <fstream>
#include <iomanip>
#include <mutex>
#include <system_error>
#include <tuple>
#include <utility>

#include "base/errors.h"

namespace headrace {
namespace {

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

PosixFile::PosixFile(const Path& path, int flags) : PosixFile(AT_FDCWD, path, path, flags) {}

PosixFile::PosixFile(int folder, const Path& name, Path path, int flags) : path_(std::move(path)) {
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

PosixFile::~PosixFile() {
  if (descriptor_ < 0 || owner_process_.inherited()) return;
  // A child that has just been forked may not have closed its copy yet.
  if (locked_) std::ignore = flock(descriptor_, LOCK_UN);
  OpenFiles::all().remove(descriptor_);
  std::ignore = close(descriptor_);  // a file whose bytes matter is closed by `finish`
}

FileStatus PosixFile::status() const {
  struct stat status{};
  if (uninterrupted([&] { return fstat(descriptor_, &status); }) == 0) return status_from(status);
  const int code = errno;
  if (const auto again = is_transient(code) ? posix_status(path_) : std::nullopt) return *again;
  fail_on(path_, "inspect", code);
}

std::optional<std::uint64_t> PosixFile::size() const {
  const FileStatus found = status();
  return found.is_regular ? std::optional(found.bytes) : std::nullopt;
}

bool PosixFile::is_in_place() const {
  bool same = false;
  std::ignore = attempt([&] {
    const auto named = posix_status(path_);
    same = named && named->is_same_file(status());
  });
  return same;
}

std::unique_ptr<RandomAccessFile> PosixFile::open(const std::string& name, Io io) const {
  // Without O_NONBLOCK, a pipe in the file's place would hang the open.
  const int flags = O_RDONLY | (io == Io::direct ? O_DIRECT : O_NONBLOCK);
  return std::make_unique<PosixFile>(descriptor_, name, path_ / name, flags);
}

bool PosixFile::is_cached(std::uint64_t offset, std::size_t bytes) const noexcept {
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

bool PosixFile::stop_direct_io() const noexcept {
  const int flags = fcntl(descriptor_, F_GETFL);
  return flags >= 0 && fcntl(descriptor_, F_SETFL, flags & ~O_DIRECT) == 0;
}

std::size_t PosixFile::read(void* data, std::size_t bytes, std::uint64_t offset) const try {
  return read_once(data, bytes, offset);
} catch (const Error& error) {
  if (!is_transient(error.system_code())) throw;
  // A stale handle stays stale, so the file is opened again if it still has its name.
  std::optional<PosixFile> reopened;
  std::ignore = attempt([&] { reopened.emplace(path_, O_RDONLY | O_NONBLOCK); });
  return (reopened ? *reopened : *this).read_once(data, bytes, offset);
}

std::size_t PosixFile::read_once(void* data, std::size_t bytes, std::uint64_t offset) const {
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

void PosixFile::write(const void* data, std::size_t bytes, std::uint64_t offset) const {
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

void PosixFile::reserve(std::uint64_t bytes) const {
  const int result =
      uninterrupted([&] { return fallocate(descriptor_, 0, 0, static_cast<off_t>(bytes)); });
  if (result != 0 && !is_unsupported(errno)) fail_on(path_, "make room for", errno);
}

void PosixFile::sync() const {
  if (uninterrupted([&] { return fsync(descriptor_); }) != 0) fail_on(path_, "sync", errno);
}

void PosixFile::finish(std::uint64_t bytes) {
  if (uninterrupted([&] { return ftruncate(descriptor_, static_cast<off_t>(bytes)); }) != 0) {
    fail_on(path_, "set the size of", errno);
  }
  sync();
  OpenFiles::all().remove(descriptor_);
  // Some mounts store the data, and report a failure to do so, only at the close.
  // Linux has closed the file even after EINTR, but then it may not have stored the data.
  if (close(std::exchange(descriptor_, -1)) != 0) fail_on(path_, "close", errno);
}

bool PosixFile::is_locked_by_another_process() const {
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

bool PosixFile::try_lock() {
  locked_ = uninterrupted([&] { return flock(descriptor_, LOCK_EX | LOCK_NB); }) == 0;
  if (locked_ || is_unsupported(errno)) return true;  // some cluster mounts have no locks at all
  if (errno != EWOULDBLOCK) fail_on(path_, "lock", errno);
  return false;
}

std::optional<FileStatus> posix_status(const Path& path) {
  struct stat status{};
  if (retried([&] { return stat(path.c_str(), &status); }) == 0) return status_from(status);
  if (errno == ENOENT || errno == ENOTDIR || errno == ELOOP) return std::nullopt;
  fail_on(path, "inspect", errno);
}

}  // namespace headrace
