// The requests that an object store takes. The Python package implements them with obstore, which
// signs and retries them. All that is built on them is in this folder.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <string_view>

namespace headrace {

struct ObjectInfo {
  std::uint64_t bytes = 0;
  std::int64_t modified = 0;  // in seconds since 1970
  std::string etag{};
  // A listing gives neither of these two.
  std::string version{};  // What `put` takes to replace the object only if it is unchanged.
  bool is_ours = false;   // A client of ours wrote it, or its original, for this run.
};

// What lies directly below a prefix, by name.
struct ObjectListing {
  std::map<std::string, ObjectInfo> files{};
  std::set<std::string> folders{};

  [[nodiscard]] bool empty() const noexcept { return files.empty() && folders.empty(); }
};

struct UploadPiece {
  std::string_view bytes;
  std::shared_ptr<const void> owner;
};

// The client of one bucket. Every call is thread-safe and blocks. A failure is an Error of kind
// `storage`, and a write that fails may have happened, or may happen later. Its code is one of:
//
//   EEXIST     A write's condition did not hold.
//   EACCES     The credentials are missing or wrong, or do not allow the request.
//   ENODEV     The bucket does not exist.
//   EREMOTEIO  Anything else.
class ObjectClient {
 public:
  using Sink = std::function<void(std::string_view)>;
  // Blocks until it can return the next bytes of an upload, or nothing after the last.
  using Source = std::function<std::optional<UploadPiece>()>;

  virtual ~ObjectClient() = default;

  // Passes up to `bytes` from `offset` to `take`, in order, and describes the whole object. Returns
  // nothing if there is no such object.
  virtual std::optional<ObjectInfo> get(const std::string& key, std::uint64_t offset,
                                        std::size_t bytes, const Sink& take) const = 0;
  [[nodiscard]] virtual ObjectListing list(const std::string& prefix) const = 0;

  // With a `version`, this writes only if the object has that one, or is absent if that is empty.
  virtual ObjectInfo put(const std::string& key, std::string_view content,
                         const std::optional<std::string>& version) const = 0;
  // Writes an object of `bytes` in several parts at once. It drops each piece when that is sent.
  virtual ObjectInfo upload(const std::string& key, std::uint64_t bytes, std::size_t part_bytes,
                            const Source& next) const = 0;
  // Copies an object on the server. Returns false if there is no such object.
  [[nodiscard]] virtual bool copy(const std::string& from, const std::string& to) const = 0;
  virtual void remove(std::span<const std::string> keys) const = 0;

  // Runs `wait`, which waits for requests of other threads. If those need a lock that the caller
  // may hold, such as Python's GIL, this releases it meanwhile.
  virtual void let_others_run(const std::function<void()>& wait) const { wait(); }
  // Throws if the program wants the calling thread to stop waiting, as after Ctrl-C.
  virtual void allow_interrupt() const {}

  // A thread that makes requests for one of the program's threads has this. Once it is true, a
  // request may fail without waiting for its reply.
  static inline thread_local const std::atomic<bool>* is_abandoned = nullptr;
};

}  // namespace headrace
