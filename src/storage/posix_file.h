// Files and folders. Every failure is an Error of kind `storage` that names the path, and every
// call may block. A call that only reads is tried once more after EIO or ESTALE, which a shared
// file system may report for a moment. A write or a sync is never repeated, since the kernel may
// have dropped its data.
#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "core/process.h"

namespace headrace {

using Path = std::filesystem::path;

// What direct I/O asks of addresses, offsets and sizes.
inline constexpr std::size_t io_alignment = 4096;

// Tells one file from another, and one version of a file from the next.
struct FileStatus {
  std::uint64_t device = 0;
  std::uint64_t inode = 0;
  bool is_regular = false;
  std::uint64_t bytes = 0;
  std::int64_t modified = 0;  // in nanoseconds

  [[nodiscard]] bool is_same_file(const FileStatus& other) const noexcept {
    return device == other.device && inode == other.inode;
  }
  friend bool operator==(const FileStatus&, const FileStatus&) = default;
};

// An open file or folder. A forked child closes it at once, so a data loader's workers hold neither
// a lock nor the space of deleted checkpoints.
class File {
 public:
  // `flags` are those of open(2). O_DIRECT is dropped where the file system refuses it.
  File(const Path& path, int flags);
  // A name in an open folder, wherever that folder has moved since.
  File(const File& folder, const std::string& name, int flags);
  File(File&& other) noexcept;
  File& operator=(File&&) = delete;
  ~File();

  [[nodiscard]] const Path& path() const noexcept { return path_; }
  [[nodiscard]] FileStatus status() const;
  // None unless it is a regular file.
  [[nodiscard]] std::optional<std::uint64_t> size() const;
  // Whether its path still leads to it.
  [[nodiscard]] bool is_in_place() const;
  // Whether the page cache holds most of this range.
  [[nodiscard]] bool is_cached(std::uint64_t offset, std::size_t bytes) const noexcept;

  // Gives the bytes read, which are fewer only at the end of the file.
  std::size_t read(void* data, std::size_t bytes, std::uint64_t offset) const;
  [[nodiscard]] std::string read_start(std::size_t bytes) const;
  void write(const void* data, std::size_t bytes, std::uint64_t offset) const;

  // Takes the space now, where the file system can: writes then run in parallel, and a full disk
  // shows early.
  void reserve(std::uint64_t bytes) const;
  void truncate(std::uint64_t bytes) const;
  void sync() const;

  // Syncs and closes a file that was written. Some mounts store the data, and report a failure to
  // do so, only at the close.
  void finish();

  // Takes the file's lock, which lasts until this is closed or the process dies. Gives false if
  // another holds it, and true on a mount that has no locks.
  bool try_lock();
  // Whether another process holds the file's lock, as far as the system tells. It does not take it.
  [[nodiscard]] bool is_locked_by_another() const;

 private:
  File(int folder, const Path& name, Path path, int flags);
  std::size_t read_once(void* data, std::size_t bytes, std::uint64_t offset) const;
  // After EINVAL: some file systems accept O_DIRECT at open, and refuse it later.
  [[nodiscard]] bool stop_direct_io() const noexcept;

  Birth birth_;
  Path path_;
  int descriptor_ = -1;
  bool locked_ = false;
};

// Whether this errno says that the file system lacks a feature.
bool is_unsupported(int code);
[[noreturn]] void fail_on(const Path& path, std::string_view action, int code);

void make_folder(const Path& path);
// Like `mkdir -p`, and each new folder is durable.
void make_folders(const Path& path);
// A file system that cannot sync a folder is tolerated.
void sync_folder(const Path& path);
// Nothing if the folder does not exist.
std::vector<std::string> names_in(const Path& folder);
// Does not follow a link.
std::filesystem::file_type type_of(const Path& path);
// Follows a link. Gives none if the path leads nowhere.
std::optional<FileStatus> status_of(const Path& path);
void rename_path(const Path& from, const Path& to);
// Swaps two names at once; false where the file system cannot.
bool exchange_paths(const Path& a, const Path& b);
// Deletes a file or an empty folder, which may be gone already. Gives false if it has to stay for
// now: a network mount keeps a file while a reader has it open, and so keeps its folder too.
bool remove_path(const Path& path);
// The same for a folder with all that it holds. It does not follow links.
bool remove_tree(const Path& path);
// Whether this is the name under which a network mount keeps a deleted file that is still open.
bool is_deleted_but_open(std::string_view name);

}  // namespace headrace
