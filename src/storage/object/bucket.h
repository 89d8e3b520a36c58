#pragma once

#include <atomic>
#include <chrono>
#include <cstddef>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <set>
#include <span>
#include <string>

#include "storage/object/head.h"
#include "storage/object/object_client.h"
#include "storage/storage.h"

namespace headrace {

// What differs between the services. Only the row for S3 has run against a server.
struct Service {
  std::string_view scheme;
  std::uint64_t most_copy_bytes;                    // in one copy on the server
  std::chrono::milliseconds between_writes_to_key;  // Faster writes to one key are refused.
};

// One bucket's objects, under their own keys. It keeps the answers to lookups, adds this process's
// changes to them, and gives one again if the thread's CachedLookups accepts its age. Thread-safe.
class Bucket {
 public:
  using Clock = CachedLookups::Clock;

  struct Object {
    ObjectInfo info;
    std::string start{};  // Its first bytes, as far as they are known.
  };
  struct Listing {
    ObjectListing names;
    Clock::time_point received{};
    // The nonce that the head under this prefix was known to have before the request.
    std::string earlier_nonce{};
    // Lets a user of the listing do something once, whatever this process adds to it later.
    std::shared_ptr<std::atomic<bool>> is_examined = std::make_shared<std::atomic<bool>>();
  };

  // `url` has a scheme and a bucket.
  Bucket(std::string url, std::unique_ptr<ObjectClient> client);

  [[nodiscard]] const ObjectClient& client() const noexcept { return *client_; }
  [[nodiscard]] const Service& service() const noexcept { return service_; }
  [[nodiscard]] std::string url_of(const std::string& key) const { return join_key(url_, key); }

  // These two return null if there is no such object. `object` also fetches the first `bytes`.
  std::shared_ptr<const Object> object(const std::string& key, std::size_t bytes = 0);
  std::shared_ptr<const Head> head(const std::string& run);
  std::shared_ptr<const Listing> list(const std::string& prefix);

  // These two make no request, and return nothing if no answer is recent enough.
  std::optional<std::shared_ptr<const Head>> known_head(const std::string& run);
  std::optional<bool> is_known_folder(const std::string& prefix);

  // Writes an object that must not exist, unless with the same content.
  void create(const std::string& key, std::string_view content);
  bool copy(const std::string& from, const std::string& to);
  void remove(std::span<const std::string> keys);

  // These two record writes that were made through `client`.
  void note_written(const std::string& key, Object object);
  void note_head(const std::string& run, std::shared_ptr<const Head> head, Clock::time_point sent);
  // Records that a head is to count as absent, unless one has been seen there.
  void note_no_head(const std::string& run);
  // Leaves an entry out of a run's head from now on. The name must never be used again.
  void ignore_entry(const std::string& run, const std::string& name);
  // Drops the answers about all that is below a prefix, but for the heads.
  void forget(const std::string& prefix);

  // Calls `work` with each index on several threads, which share the caller's CachedLookups, and
  // throws the first failure.
  void in_parallel(std::size_t count, const std::function<void(std::size_t)>& work) const;

 private:
  template <typename Value>
  struct Answer {
    std::optional<std::shared_ptr<Value>> value{};
    Clock::time_point asked{};
    // An answer to a request from before this process's latest change may lack that change.
    Clock::time_point changed{};
  };
  template <typename Value>
  using Answers = std::map<std::string, Answer<Value>>;

  // The caller of these holds the mutex.
  template <typename Value>
  static const std::shared_ptr<Value>* recent(const Answers<Value>& answers,
                                              const std::string& key);
  template <typename Value>
  static void keep(Answer<Value>& answer, std::shared_ptr<Value> value, Clock::time_point asked);
  std::optional<bool> folder_exists(const std::string& prefix) const;
  std::optional<std::shared_ptr<const Object>> listed_object(const std::string& key) const;
  ObjectListing* change_listing(const std::string& prefix, std::set<std::string>& copied);
  void note_changes(std::span<const std::string> keys, const std::shared_ptr<const Object>& object);
  void limit_memory(const std::string& key, std::size_t added_bytes);

  const std::string url_;
  const Service& service_;
  const std::unique_ptr<ObjectClient> client_;

  std::mutex mutex_;  // It is never held during a request.
  Answers<const Object> objects_;
  Answers<Listing> listings_;
  Answers<const Head> heads_;  // by run
  std::set<std::string> ignored_entries_;
  std::deque<std::pair<std::string, std::size_t>> starts_;  // The keys and sizes, oldest first.
  std::size_t start_bytes_ = 0;
};

// Splits a key at its last slash.
std::pair<std::string, std::string> parent_and_name(const std::string& key);

}  // namespace headrace
