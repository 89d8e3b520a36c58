// The boundary between checkpoints and the place that stores them. A Storage moves bytes and names,
// and knows nothing of steps or manifests. To add a store, implement these interfaces, and return
// it from `storage_for`.
//
// Every call is thread-safe and may block. A failure is an Error of kind `storage` that names the
// path and carries an errno.
#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace headrace {

using Path = std::filesystem::path;
using FileType = std::filesystem::file_type;

// Direct I/O bypasses the page cache. Its addresses, offsets and sizes must be aligned to this.
inline constexpr std::size_t io_alignment = 4096;
enum class Io : std::uint8_t { buffered, direct };

// An object store keeps a folder's files under its name, this and a random token, if it has used
// the plain name before. A copy of the objects has that name.
inline constexpr std::string_view upload_infix = ".upload-";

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
  // Passes a whole range to `use` in the store's own memory, which saves the copy that `read`
  // makes. The address suits any type. Returns false, without that call, if the store cannot do so.
  virtual bool lend(std::size_t /*bytes*/, std::uint64_t /*offset*/,
                    const std::function<void(const std::byte*)>& /*use*/) const {
    return false;
  }

  // Returns the first `bytes` of the file, or all of it if it is shorter.
  [[nodiscard]] std::string read_start(std::size_t bytes) const;
};

// A new file. Several threads may write different ranges of it, in any order.
class WritableFile {
 public:
  virtual ~WritableFile() = default;

  virtual void write(const void* data, std::size_t bytes, std::uint64_t offset) const = 0;
  // Like `write`, but an upload may return at once, and keep `owner` until it has sent the bytes.
  virtual void write_shared(const void* data, std::size_t bytes, std::uint64_t offset,
                            const std::shared_ptr<const void>& /*owner*/) const {
    write(data, bytes, offset);
  }
  // Says that some bytes will never come, so that an upload drops those that wait for them.
  virtual void cancel() const noexcept {}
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
  // Says that these files will soon be opened, so that an object store can ask for all at once.
  virtual void prefetch(std::span<const std::string> /*names*/) const {}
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
  // A file is uploaded from its start to its end, in parts of `upload_part_bytes`. So the bytes of
  // a `write_shared` are kept until all those before them, and the rest of their part, have come.
  bool needs_order = false;
};

// Returns the size of the parts in which an object store takes a file of this size.
std::size_t upload_part_bytes(std::uint64_t file_bytes) noexcept;

// While this exists, an object store may answer this thread's lookups with what it has learned
// since then, and not by a request for each. It always shows this process's own changes.
class CachedLookups {
 public:
  using Clock = std::chrono::steady_clock;

  // Continues the enclosing scope, if there is one.
  CachedLookups() noexcept;
  explicit CachedLookups(Clock::time_point since) noexcept;
  CachedLookups(const CachedLookups&) = delete;
  CachedLookups& operator=(const CachedLookups&) = delete;
  ~CachedLookups();

  // Accepts answers of any age. This suits the holder of the lock, whom no other writer can pass.
  static CachedLookups of_any_age() noexcept { return CachedLookups(Clock::time_point()); }
  static CachedLookups from_now() noexcept { return CachedLookups(Clock::now()); }

  // Returns the time of the oldest answer that this thread accepts.
  static Clock::time_point oldest() noexcept;
  // Makes all scopes of this thread begin now. Call it on finding that an answer is out of date.
  static void renew() noexcept;

 private:
  std::optional<Clock::time_point> enclosing_;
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
  // Makes a file that must not exist yet. `bytes` is the size that it will have, or 0 for a small
  // file of any size.
  [[nodiscard]] virtual std::unique_ptr<WritableFile> create(const Path& path, std::uint64_t bytes,
                                                             Io io) const = 0;

  // These change names. The change is durable once `sync_folder` has returned for the parent.
  virtual void make_folder(const Path& path) const = 0;
  // Makes a folder that is to be filled and then renamed to `destination`. An object store cannot
  // move its files, so it puts them under that name from the start.
  virtual void make_draft(const Path& path, const Path& /*destination*/) const {
    make_folder(path);
  }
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

  // Says that the caller will soon read the start of these files, and list those that end with a
  // slash. Within a CachedLookups, an object store then makes those requests all at once.
  virtual void prefetch(std::span<const Path> /*paths*/) const {}

  // The rest are built from the calls above, unless a store has a faster way.
  [[nodiscard]] bool exists(const Path& path) const { return type(path) != FileType::not_found; }
  // Writes a new, durable file.
  void write_file(const Path& path, std::string_view content) const;
  // Makes a folder and any missing parents, durably.
  virtual void make_folders(const Path& path) const;
  // As `remove`, for a folder with all that it holds. It does not follow links.
  virtual bool remove_tree(const Path& path) const;
  // As `remove`, for those of a folder's names that are not folders. The last goes after the rest.
  virtual bool remove_files(const Path& folder, std::span<const std::string> names) const;
  // Describes the problem, if `path` is a link whose target is missing.
  [[nodiscard]] std::optional<std::string> dangling_link_problem(const Path& path) const;
  // Throws if the path leads through such a link, as it does when a mount is absent.
  void refuse_dangling_link(const Path& path) const;
};

// Returns the store that holds `path`. That is the POSIX file system, unless it is a URL.
const Storage& storage_for(const Path& path);

[[noreturn]] void fail_on(const Path& path, std::string_view action, int code);

// Runs `work`, which looks for something that may be absent, unreadable or malformed, and ignores
// its errors. It does throw if an object store could not answer, since that shows nothing.
void probe(const std::function<void()>& work);

}  // namespace headrace
