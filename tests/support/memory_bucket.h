// An object store in memory, at the URL s3://memory, that can fail at any request.
#pragma once

#include <cerrno>
#include <chrono>
#include <cstring>
#include <functional>
#include <map>
#include <mutex>
#include <string>
#include <utility>
#include <vector>

#include "headrace/error.h"
#include "storage/object/object_storage.h"

namespace headrace::test {

enum class Fault : std::uint8_t {
  none,
  lost,        // The request fails, and has no effect.
  lost_reply,  // It fails after its effect.
  late,        // It fails, and has its effect when the test calls `deliver_late`.
};

struct MemoryBucket {
  struct Object {
    std::string content;
    ObjectInfo info;
  };

  // Returns the only bucket, whose contents last from test to test.
  static MemoryBucket& instance();

  void store(const std::string& key, std::string content) {
    const std::string version = std::to_string(++versions);
    const auto now = std::chrono::system_clock::now().time_since_epoch();
    const ObjectInfo info{content.size(), duration_cast<std::chrono::seconds>(now).count(), version,
                          version, true};
    objects[key] = {std::move(content), info};
  }

  void deliver_late() {
    const std::scoped_lock lock(mutex);
    for (const auto& effect : std::exchange(late, {})) effect();
  }

  void set_faults(std::function<Fault(const std::string&)> chosen = {}) {
    const std::scoped_lock lock(mutex);
    choose = std::move(chosen);
  }

  std::recursive_mutex mutex;
  std::map<std::string, Object> objects;
  // Sees each request, such as "put run/key", with the mutex held.
  std::function<Fault(const std::string&)> choose;
  std::vector<std::function<void()>> late;
  bool ignores_conditions = false;
  std::uint64_t versions = 0;
};

class MemoryClient final : public ObjectClient {
 public:
  std::optional<ObjectInfo> get(const std::string& key, std::uint64_t offset, std::size_t bytes,
                                const Sink& take) const override {
    const std::scoped_lock lock(bucket_.mutex);
    request("get " + key, [] {});
    const auto found = bucket_.objects.find(key);
    if (found == bucket_.objects.end()) return std::nullopt;
    const std::string_view content = found->second.content;
    take(content.substr(std::min(offset, content.size()), bytes));
    return found->second.info;
  }

  ObjectListing list(const std::string& prefix) const override {
    const std::scoped_lock lock(bucket_.mutex);
    request("list " + prefix, [] {});
    ObjectListing listing;
    const std::string start = prefix.empty() ? "" : prefix + "/";
    for (auto each = bucket_.objects.lower_bound(start);
         each != bucket_.objects.end() && each->first.starts_with(start); ++each) {
      const std::string name = each->first.substr(start.size());
      const ObjectInfo& info = each->second.info;
      if (name.find('/') == std::string::npos) {
        listing.files[name] = {info.bytes, info.modified, info.etag};
      } else {
        listing.folders.insert(name.substr(0, name.find('/')));
      }
    }
    return listing;
  }

  ObjectInfo put(const std::string& key, std::string_view content,
                 const std::optional<std::string>& version) const override {
    const std::scoped_lock lock(bucket_.mutex);
    const std::uint64_t before = bucket_.versions;
    request("put " + key, [&bucket = bucket_, key, version, kept = std::string(content)] {
      const auto found = bucket.objects.find(key);
      const std::string current = found == bucket.objects.end() ? "" : found->second.info.version;
      if (!version || version == current || bucket.ignores_conditions) bucket.store(key, kept);
    });
    const auto found = bucket_.objects.find(key);
    if (bucket_.versions == before || found == bucket_.objects.end() ||
        found->second.content != content) {
      throw Error(Error::Kind::storage, "the condition does not hold", EEXIST);
    }
    return found->second.info;
  }

  // As a real client does, this borrows the pieces until their part is full.
  ObjectInfo upload(const std::string& key, std::uint64_t, std::size_t part_bytes,
                    const Source& next) const override {
    std::string content;
    std::vector<UploadPiece> held;
    std::size_t held_bytes = 0;
    while (auto piece = next()) {
      held_bytes += held.emplace_back(std::move(*piece)).bytes.size();
      if (held_bytes < part_bytes) continue;
      request("part " + key, [] {});
      UploadPiece rest = held.back();
      held_bytes %= part_bytes;
      held.back().bytes.remove_suffix(held_bytes);
      rest.bytes.remove_prefix(rest.bytes.size() - held_bytes);
      for (const UploadPiece& each : std::exchange(held, {})) content += each.bytes;
      if (held_bytes > 0) held.push_back(std::move(rest));
    }
    for (const UploadPiece& each : held) content += each.bytes;
    return put(key, content, std::nullopt);
  }

  bool copy(const std::string& from, const std::string& to) const override {
    const std::scoped_lock lock(bucket_.mutex);
    const auto found = bucket_.objects.find(from);
    if (found == bucket_.objects.end()) return false;
    const std::string content = found->second.content;  // A late request may delete the object.
    put(to, content, std::nullopt);
    return true;
  }

  void remove(std::span<const std::string> keys) const override {
    request("delete " + keys.front(),
            [&bucket = bucket_, kept = std::vector(keys.begin(), keys.end())] {
              for (const std::string& key : kept) bucket.objects.erase(key);
            });
  }

 private:
  void request(const std::string& what, const std::function<void()>& effect) const {
    const std::scoped_lock lock(bucket_.mutex);
    const Fault fault = bucket_.choose ? bucket_.choose(what) : Fault::none;
    if (fault == Fault::none || fault == Fault::lost_reply) effect();
    if (fault == Fault::late) bucket_.late.push_back(effect);
    if (fault != Fault::none) throw Error(Error::Kind::storage, "cannot " + what, EREMOTEIO);
  }

  MemoryBucket& bucket_ = MemoryBucket::instance();
};

inline MemoryBucket& MemoryBucket::instance() {
  static auto* const bucket = new MemoryBucket;  // A lease's thread may use it during exit.
  use_object_clients([](const std::string&) -> std::unique_ptr<ObjectClient> {
    return std::make_unique<MemoryClient>();
  });
  return *bucket;
}

}  // namespace headrace::test
