#include "storage/object/upload.h"

#include <algorithm>
#include <cerrno>
#include <condition_variable>
#include <cstring>
#include <map>
#include <mutex>
#include <semaphore>
#include <thread>
#include <utility>

#include "base/errors.h"
#include "base/process.h"

namespace headrace {
namespace {

// Each upload has several parts in flight, and each part takes a socket.
constexpr std::ptrdiff_t most_uploads = 16;
// `write` waits while this many parts are ready and have not been taken.
constexpr std::size_t most_copied_parts = 2;

struct UploadSlots {
  std::counting_semaphore<most_uploads> free{most_uploads};
};

class SmallUpload final : public WritableFile {
 public:
  SmallUpload(Bucket& bucket, std::string key) : bucket_(bucket), key_(std::move(key)) {}

  void write(const void* data, std::size_t bytes, std::uint64_t offset) const override {
    const std::scoped_lock lock(mutex_);
    content_.resize(std::max(content_.size(), offset + bytes));
    content_.replace(offset, bytes, std::string_view(static_cast<const char*>(data), bytes));
  }

  void finish(std::uint64_t bytes) override {
    content_.resize(bytes);
    bucket_.create(key_, content_);
  }

 private:
  Bucket& bucket_;
  const std::string key_;
  mutable std::mutex mutex_;
  mutable std::string content_;
};

// Puts pieces that come in any order into the order of their offsets, and uploads them.
class OrderedUpload {
 public:
  OrderedUpload(Bucket& bucket, std::string key, std::uint64_t bytes)
      : bucket_(bucket),
        key_(std::move(key)),
        bytes_(bytes),
        part_bytes_(upload_part_bytes(bytes)) {}
  OrderedUpload(const OrderedUpload&) = delete;
  OrderedUpload& operator=(const OrderedUpload&) = delete;
  ~OrderedUpload() {
    cancel();
    std::ignore = attempt([this] { join(); });
  }

  void await_room() {
    bucket_.client().let_others_run([this] {
      std::unique_lock lock(mutex_);
      changed_.wait(lock,
                    [&] { return failure_ || ready_ - taken_ < most_copied_parts * part_bytes_; });
    });
  }

  void add(UploadPiece piece, std::uint64_t offset) {
    const std::scoped_lock lock(mutex_);
    if (failure_ || offset >= bytes_ || piece.bytes.empty()) return;
    piece.bytes = piece.bytes.substr(0, bytes_ - offset);
    pieces_.emplace(offset, std::move(piece));
    for (auto each = pieces_.find(ready_); each != pieces_.end() && each->first == ready_; ++each)
      ready_ += each->second.bytes.size();
    // A save writes all its headers first, and a file that has only that must not take a slot.
    if (!thread_.joinable() && ready_ >= std::min(bytes_, part_bytes_))
      thread_ = start_thread("store upload", [this] { run(); });
    changed_.notify_all();
  }

  void cancel() noexcept {
    stop(attempt([this] { fail_on(bucket_.url_of(key_), "upload", ECANCELED); }));
  }

  void finish(std::uint64_t bytes) {
    std::unique_lock lock(mutex_);
    if (!failure_ && (bytes != bytes_ || ready_ != bytes_)) {
      fail(Kind::invalid, bucket_.url_of(key_), " was to have ", bytes_, " bytes, but got ", ready_,
           " and was cut to ", bytes);
    }
    lock.unlock();
    join();
    lock.lock();
    if (failure_) std::rethrow_exception(failure_);
  }

 private:
  void join() {
    if (thread_.joinable()) bucket_.client().let_others_run([this] { thread_.join(); });
  }

  void stop(const std::exception_ptr& failure) noexcept {
    const std::scoped_lock lock(mutex_);
    if (!failure_) failure_ = failure;
    pieces_.clear();
    changed_.notify_all();
  }

  void run() {
    auto& slots = per_process<UploadSlots>().free;
    // libstdc++'s `acquire` can miss its wake-up, and sleep for ever: see GCC's bug 104928.
    while (!slots.try_acquire_for(std::chrono::milliseconds(100))) {
    }
    const auto failure = attempt([this] { bucket_.note_written(key_, {upload()}); });
    slots.release();
    if (failure) stop(failure);
  }

  // Only this thread changes `taken_`.
  ObjectInfo upload() {
    for (int tries = 3;;) {
      try {
        return bucket_.client().upload(key_, bytes_, part_bytes_, [this] { return next(); });
      } catch (const Error& error) {
        if (error.system_code() != EREMOTEIO) throw;
        if (taken_ == 0 && --tries > 0) continue;
        // Only the last reply may have been lost. No other attempt writes to this key.
        const auto scope = CachedLookups::from_now();
        const auto found = taken_ == bytes_ ? bucket_.object(key_) : nullptr;
        if (!found || found->info.bytes != bytes_) throw;
        return found->info;
      }
    }
  }

  std::optional<UploadPiece> next() {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [this] { return failure_ || taken_ < ready_ || taken_ == bytes_; });
    if (failure_) std::rethrow_exception(failure_);
    if (taken_ == bytes_) return std::nullopt;
    UploadPiece piece = std::move(pieces_.extract(taken_).mapped());
    taken_ += piece.bytes.size();
    changed_.notify_all();
    return piece;
  }

  Bucket& bucket_;
  const std::string key_;
  const std::uint64_t bytes_;
  const std::uint64_t part_bytes_;

  std::mutex mutex_;
  std::condition_variable changed_;
  std::map<std::uint64_t, UploadPiece> pieces_;  // by offset
  std::uint64_t ready_ = 0;                      // All bytes before this offset have come.
  std::uint64_t taken_ = 0;
  std::exception_ptr failure_;
  std::thread thread_;
};

class LargeUpload final : public WritableFile {
 public:
  LargeUpload(Bucket& bucket, std::string key, std::uint64_t bytes)
      : upload_(bucket, std::move(key), bytes) {}

  void write(const void* data, std::size_t bytes, std::uint64_t offset) const override {
    upload_.await_room();
    const auto copy = std::make_shared<const std::string>(static_cast<const char*>(data), bytes);
    upload_.add({*copy, copy}, offset);
  }

  void write_shared(const void* data, std::size_t bytes, std::uint64_t offset,
                    const std::shared_ptr<const void>& owner) const override {
    upload_.add({{static_cast<const char*>(data), bytes}, owner}, offset);
  }

  void cancel() const noexcept override { upload_.cancel(); }
  void finish(std::uint64_t bytes) override { upload_.finish(bytes); }

 private:
  mutable OrderedUpload upload_;
};

}  // namespace

std::unique_ptr<WritableFile> start_upload(Bucket& bucket, std::string key, std::uint64_t bytes) {
  if (bytes == 0) return std::make_unique<SmallUpload>(bucket, std::move(key));
  return std::make_unique<LargeUpload>(bucket, std::move(key), bytes);
}

}  // namespace headrace
