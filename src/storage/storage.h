// The boundary between checkpoints and the place that stores them. A Storage moves bytes and names,
// and knows nothing of steps or manifests. To add a store, implement these interfaces, and return
// it from `storage_for`.
//
// Every call is thread-safe and may block. A failure is an Error of kind `storage` that names the
// path and carries an errno.
#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace headrace {

using Path = std::filesystem::path;
using FileType = std::filesystem::file_type;

// Direct I/O bypasses the page cache. Its addresses, offsets and sizes must be aligned to this.
inline constexpr std::size_t io_alignment = 4096;
enum class Io : std::uint8_t { buffered, direct };

// Tells one file from another, and one version of a file from the next.
struct FileStatus {
  std::uint64_t device = 0;
  std::uint64_t inode = 0;
  bool is_regular = false;
  std::uint64_t bytes = 0;
  std::int64_t modified = 0;  // in nanoseconds since 1970

  [[nodiscard]] bool is_same_file(const FileStatus& other) const noexcept {
    return device == other.device && inode == other.inode;
  }
  friend bool operator==(const FileStatus&, const FileStatus&) = default;
};

// A file that is open for reading. It stays readable after it has been deleted, if the store
// allows.
class RandomAccessFile {
 public:
  virtual ~RandomAccessFile() = default;

  // Returns the file's size, or none if it is not a regular file.
  [[nodiscard]] virtual std::optional<std::uint64_t> size() const = 0;
  // Returns the number of bytes read, which is less than `bytes` only at the end of the file.
  virtual std::size_t read(void* data, std::size_t bytes, std::uint64_t offset) const = 0;
  // Returns whether a buffered read of this range would mostly come from memory.
  [[nodiscard]] virtual bool is_cached(std::uint64_t offset, std::size_t bytes) const noexcept = 0;
  // Returns whether each read is a request to a server, so that they should be few and concurrent.
  [[nodiscard]] virtual bool is_remote() const noexcept { return false; }

  // Returns the first `bytes` of the file, or all of it if it is shorter.
  [[nodiscard]] std::string read_start(std::size_t bytes) const;
};

// A new file. Several threads may write different ranges of it, in any order.
class WritableFile {
 public:
  virtual ~WritableFile() = default;

  virtual void write(const void* data, std::size_t bytes, std::uint64_t offset) const = 0;
  // Cuts the file to `bytes`, makes it durable, and closes it.
  virtual void finish(std::uint64_t bytes) = 0;
};

// An open folder. Its files can still be opened after it has been renamed.
class Folder {
 public:
  virtual ~Folder() = default;

  [[nodiscard]] virtual const Path& path() const noexcept = 0;
  // Returns whether its path still leads to this folder.
  [[nodiscard]] virtual bool is_in_place() const = 0;
  [[nodiscard]] virtual std::unique_ptr<RandomAccessFile> open(const std::string& name,
                                                               Io io) const = 0;
};

// Keeps other writers out of a directory, until it is destroyed or the process dies.
class DirectoryLock {
 public:
  virtual ~DirectoryLock() = default;

  // Throws if the path now leads to another directory than the one that was locked.
  virtual void refuse_replaced() const = 0;
  // Returns false once the lock, or the whole directory, has been moved or deleted.
  [[nodiscard]] virtual bool is_held() const = 0;
  // Takes a lost lock again, unless the directory was replaced. Returns true if the directory
  // itself had gone, and had to be made again. No other call may run at the same time.
  virtual bool renew() = 0;
};

// How a store is written fastest from this machine.
struct WriteParallelism {
  unsigned writers = 1;  // The number of writes to keep in flight.
  // Writes to one file hold each other up, so there should be about as many files as writers.
  bool needs_several_files = false;
};

class Storage {
 public:
  virtual ~Storage() = default;

  // Returns the names in a folder, or nothing if it does not exist.
  [[nodiscard]] virtual std::vector<std::string> list(const Path& folder) const = 0;
  // Returns the type of the path itself, and does not follow a link.
  [[nodiscard]] virtual FileType type(const Path& path) const = 0;
  // Describes what the path leads to, through links. Returns nothing if it leads nowhere.
  [[nodiscard]] virtual std::optional<FileStatus> status(const Path& path) const = 0;
  // Returns the path with every link followed. Its end need not exist.
  [[nodiscard]] virtual Path resolve(const Path& path) const = 0;

  [[nodiscard]] virtual std::unique_ptr<Folder> open_folder(const Path& path) const = 0;
  [[nodiscard]] virtual std::unique_ptr<RandomAccessFile> open(const Path& path) const = 0;
  // Makes a file that must not exist yet, with room for `bytes`.
  [[nodiscard]] virtual std::unique_ptr<WritableFile> create(const Path& path, std::uint64_t bytes,
                                                             Io io) const = 0;

  // These change names. The change is durable once `sync_folder` has returned for the parent.
  virtual void make_folder(const Path& path) const = 0;
  virtual void make_link(const Path& path, const Path& target) const = 0;
  // Makes `to`, which must not exist, a file with the bytes of the finished file `from`, without
  // passing them through this process: a hard link on a disk, and a copy on the server in an object
  // store. Either name can then be deleted on its own. Returns false, and makes nothing, if the
  // store cannot do that for this file. A missing `from` is an error with ENOENT.
  [[nodiscard]] virtual bool duplicate(const Path& from, const Path& to) const = 0;
  // Moves a file or a folder atomically. It replaces a file, a link or an empty folder.
  virtual void rename(const Path& from, const Path& to) const = 0;
  // Swaps two names atomically, or returns false if the store cannot.
  [[nodiscard]] virtual bool exchange(const Path& a, const Path& b) const = 0;
  // Deletes a file, a link or an empty folder, which may be gone already. Returns false if it has
  // to stay for now: a network mount keeps a file while a reader has it open, and so its folder
  // too.
  virtual bool remove(const Path& path) const = 0;
  virtual void sync_folder(const Path& path) const = 0;

  // Creates the directory and its `private_folder`, and takes the lock in that. Throws if another
  // writer holds it, or if the store cannot hold checkpoints there.
  [[nodiscard]] virtual std::unique_ptr<DirectoryLock> lock(const Path& private_folder) const = 0;
  // Returns whether another process holds that lock. It does not take the lock.
  [[nodiscard]] virtual bool is_locked(const Path& private_folder) const = 0;

  // Returns how to write in a directory, which need not exist yet. It does not fail.
  [[nodiscard]] virtual WriteParallelism write_parallelism(const Path& directory) const = 0;

  // The rest are built from the calls above.
  [[nodiscard]] bool exists(const Path& path) const { return type(path) != FileType::not_found; }
  // Writes a new, durable file.
  void write_file(const Path& path, std::string_view content) const;
  // Makes a folder and any missing parents, durably.
  void make_folders(const Path& path) const;
  // As `remove`, for a folder with all that it holds. It does not follow links.
  bool remove_tree(const Path& path) const;
  // Describes the problem, if `path` is a link whose target is missing.
  [[nodiscard]] std::optional<std::string> dangling_link_problem(const Path& path) const;
  // Throws if the path leads through such a link, as it does when a mount is absent.
  void refuse_dangling_link(const Path& path) const;
};

// Returns the store that holds `path`. The only one is the POSIX file system.
const Storage& storage_for(const Path& path);

[[noreturn]] void fail_on(const Path& path, std::string_view action, int code);

}  // namespace headrace
