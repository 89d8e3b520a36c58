// A call that only reads is tried once more after EIO or ESTALE, which a shared file system may
// report for a moment. A write or a sync is never repeated, since the kernel may have dropped its
// data.
#pragma once

#include <cerrno>

#include "base/process.h"
#include "storage/storage.h"

namespace headrace {

// An open file or folder. A forked child closes it at once, so a data loader's workers hold neither
// a lock nor the space of deleted checkpoints.
class PosixFile final : public RandomAccessFile, public WritableFile, public Folder {
 public:
  // `flags` are those of open(2). O_DIRECT is dropped where the file system refuses it.
  PosixFile(const Path& path, int flags);
  // Opens `name` in the folder with that descriptor. `path` is what messages call it.
  PosixFile(int folder, const Path& name, Path path, int flags);
  PosixFile(const PosixFile&) = delete;
  PosixFile& operator=(const PosixFile&) = delete;
  ~PosixFile() override;

  [[nodiscard]] std::optional<std::uint64_t> size() const override;
  std::size_t read(void* data, std::size_t bytes, std::uint64_t offset) const override;
  [[nodiscard]] bool is_cached(std::uint64_t offset, std::size_t bytes) const noexcept override;

  void write(const void* data, std::size_t bytes, std::uint64_t offset) const override;
  void finish(std::uint64_t bytes) override;

  [[nodiscard]] const Path& path() const noexcept override { return path_; }
  [[nodiscard]] bool is_in_place() const override;
  [[nodiscard]] std::unique_ptr<RandomAccessFile> open(const std::string& name,
                                                       Io io) const override;

  // Takes the space now, where the file system can. Writes then run in parallel, and a full disk
  // shows early.
  void reserve(std::uint64_t bytes) const;
  void sync() const;

  // Takes the file's lock, which lasts until the file is closed. Returns false if another holds it,
  // and true on a mount that has no locks.
  bool try_lock();
  [[nodiscard]] bool is_locked_by_another_process() const;

 private:
  [[nodiscard]] FileStatus status() const;
  std::size_t read_once(void* data, std::size_t bytes, std::uint64_t offset) const;
  // Some file systems accept O_DIRECT at the open, and refuse it later with EINVAL.
  [[nodiscard]] bool stop_direct_io() const noexcept;

  OwnerProcess owner_process_;
  Path path_;
  int descriptor_ = -1;
  bool locked_ = false;
};

// Returns whether this errno means that the file system lacks a feature.
bool is_unsupported(int code);
inline bool is_transient(int code) { return code == EIO || code == ESTALE; }

// Repeats a system call for as long as a signal interrupts it.
template <typename Call>
auto uninterrupted(const Call& call) {
  auto result = call();
  while (result < 0 && errno == EINTR) result = call();
  return result;
}

// The same, and once more after a transient failure.
template <typename Call>
auto retried(const Call& call) {
  const auto result = uninterrupted(call);
  return result < 0 && is_transient(errno) ? uninterrupted(call) : result;
}

// As Storage::status.
std::optional<FileStatus> posix_status(const Path& path);

}  // namespace headrace
