#include "storage/object/object_file.h"

#include <algorithm>
#include <cerrno>
#include <utility>

#include "base/errors.h"
#include "storage/object/names.h"
#include "storage/url.h"

namespace headrace {
namespace {

// A read of the start of a file goes through the bucket's cache up to this size.
constexpr std::size_t most_cached_read_bytes = 1 << 20;

class ObjectFile final : public RandomAccessFile {
 public:
  ObjectFile(Bucket& bucket, Path path, std::string key, ObjectInfo info)
      : bucket_(bucket), path_(std::move(path)), key_(std::move(key)), info_(std::move(info)) {}

  std::optional<std::uint64_t> size() const override { return info_.bytes; }
  bool is_cached(std::uint64_t, std::size_t) const noexcept override { return false; }
  bool is_remote() const noexcept override { return true; }

  std::size_t read(void* data, std::size_t bytes, std::uint64_t offset) const override {
    bytes = std::min(bytes, info_.bytes - std::min(offset, info_.bytes));
    if (bytes == 0) return 0;
    std::size_t count = 0;
    const auto take = [&](std::string_view piece) {
      count += piece.copy(static_cast<char*>(data) + count, bytes - count);
    };
    if (offset == 0 && bytes <= most_cached_read_bytes) {
      const CachedLookups scope(opened_);
      const auto found = bucket_.object(key_, bytes);
      check(found ? &found->info : nullptr);
      take(found->start);
    } else {
      const auto found = bucket_.client().get(key_, offset, bytes, take);
      check(found ? &*found : nullptr);
    }
    return count;
  }

  bool lend(std::size_t bytes, std::uint64_t offset,
            const std::function<void(const std::byte*)>& use) const override {
    // A short reply may lie at any address within the client's buffer.
    if (bytes <= most_cached_read_bytes || offset + bytes > info_.bytes) return false;
    bool is_used = false;
    std::exception_ptr failure;
    const auto found = bucket_.client().get(key_, offset, bytes, [&](std::string_view piece) {
      const auto address = reinterpret_cast<std::uintptr_t>(piece.data());
      if (piece.size() != bytes || address % alignof(std::max_align_t) != 0) return;
      is_used = true;
      failure = attempt([&] { use(reinterpret_cast<const std::byte*>(piece.data())); });
    });
    check(found ? &*found : nullptr);
    if (failure) std::rethrow_exception(failure);
    return is_used;
  }

 private:
  void check(const ObjectInfo* found) const {
    if (found != nullptr && found->etag == info_.etag) return;
    CachedLookups::renew();
    throw Error(Kind::storage,
                text("cannot read ", path_.native(), ": it has been ",
                     found != nullptr ? "replaced" : "deleted", " since it was opened"),
                ESTALE);
  }

  Bucket& bucket_;
  const Path path_;
  const std::string key_;
  const ObjectInfo info_;
  const CachedLookups::Clock::time_point opened_ = CachedLookups::oldest();
};

class ObjectFolder final : public Folder {
 public:
  ObjectFolder(Bucket& bucket, Path path, std::string prefix)
      : bucket_(bucket), path_(std::move(path)), prefix_(std::move(prefix)) {}

  const Path& path() const noexcept override { return path_; }

  // A caller asks this when something is amiss, so no earlier answer will do.
  bool is_in_place() const override {
    const CachedLookups scope;
    CachedLookups::renew();
    const Place place = locate(bucket_, Url(path_).key);
    return place.key == prefix_ && type_of(bucket_, place) == FileType::directory;
  }

  std::unique_ptr<RandomAccessFile> open(const std::string& name, Io) const override {
    const CachedLookups scope(opened_);
    return open_object(bucket_, path_ / name, join_key(prefix_, name));
  }

  void prefetch(std::span<const std::string> names) const override {
    const CachedLookups scope(opened_);
    bucket_.in_parallel(names.size(), [&](std::size_t i) {
      probe([&] { bucket_.object(join_key(prefix_, names[i]), 1); });
    });
  }

 private:
  Bucket& bucket_;
  const Path path_;
  const std::string prefix_;
  const CachedLookups::Clock::time_point opened_ = CachedLookups::oldest();
};

}  // namespace

std::unique_ptr<RandomAccessFile> open_object(Bucket& bucket, const Path& path,
                                              const std::optional<std::string>& key) {
  const auto found = key && !key->empty() ? bucket.object(*key) : nullptr;
  if (!found) fail_on(path, "open", ENOENT);
  return std::make_unique<ObjectFile>(bucket, path, *key, found->info);
}

std::unique_ptr<Folder> open_prefix(Bucket& bucket, const Path& path, const std::string& prefix) {
  return std::make_unique<ObjectFolder>(bucket, path, prefix);
}

}  // namespace headrace
