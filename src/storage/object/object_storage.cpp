#include "storage/object/object_storage.h"

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <map>
#include <mutex>
#include <utility>

#include "base/errors.h"
#include "base/process.h"
#include "storage/object/leftovers.h"
#include "storage/object/names.h"
#include "storage/object/object_file.h"
#include "storage/object/object_lock.h"
#include "storage/object/upload.h"
#include "storage/url.h"

namespace headrace {
namespace {

class ObjectStorage final : public Storage {
 public:
  ObjectStorage(const std::string& url, std::unique_ptr<ObjectClient> client)
      : bucket_(url, std::move(client)) {}

  std::vector<std::string> list(const Path& folder) const override {
    const CachedLookups scope;
    prefetch_folder(bucket_, Url(folder).key);
    return names_in(bucket_, place_of(folder));
  }

  FileType type(const Path& path) const override {
    const CachedLookups scope;
    return type_of(bucket_, place_of(path, LastLink::keep));
  }

  std::optional<FileStatus> status(const Path& path) const override {
    const CachedLookups scope;
    const Place place = place_of(path);
    const FileType found = type_of(bucket_, place);
    if (found == FileType::not_found || !place.key) return std::nullopt;
    const std::hash<std::string> hash;
    const std::uint64_t device = hash(bucket_.url_of(""));
    if (found == FileType::directory) return FileStatus{device, hash(*place.key)};
    const auto object = bucket_.object(*place.key);
    if (!object) return std::nullopt;
    return FileStatus{device, hash(*place.key + object->info.etag), true, object->info.bytes,
                      object->info.modified * std::nano::den};
  }

  Path resolve(const Path& path) const override {
    const CachedLookups scope;
    return bucket_.url_of(place_of(path).path);
  }

  std::unique_ptr<Folder> open_folder(const Path& path) const override {
    const CachedLookups scope;
    const Place place = place_of(path);
    // A step of many ranks takes many requests to list, so the head's word is taken for it.
    const bool is_named =
        place.is_entry && bucket_.is_known_folder(place.key.value_or("")) != false;
    const FileType found = is_named ? FileType::directory : type_of(bucket_, place);
    if (found != FileType::directory || !place.key)
      fail_on(path, "open", found == FileType::regular ? ENOTDIR : ENOENT);
    return open_prefix(bucket_, path, *place.key);
  }

  std::unique_ptr<RandomAccessFile> open(const Path& path) const override {
    const CachedLookups scope;
    return open_object(bucket_, path, place_of(path).key);
  }

  void prefetch(std::span<const Path> paths) const override {
    const CachedLookups scope;
    bucket_.in_parallel(paths.size(), [&](std::size_t i) {
      probe([&] {
        const auto key = place_of(paths[i]).key;
        if (!key) return;
        paths[i].has_filename() ? void(bucket_.object(*key)) : void(bucket_.list(*key));
      });
    });
  }

  std::unique_ptr<WritableFile> create(const Path& path, std::uint64_t bytes, Io) const override {
    return start_upload(bucket_, key_to_write(path), bytes);
  }

  bool duplicate(const Path& from, const Path& to) const override {
    const std::uint64_t limit = bucket_.service().most_copy_bytes;
    if (limit == 0) return false;
    const std::string target = key_to_write(to);
    // The head that has the target's draft is also recent enough for the source.
    const auto scope = CachedLookups::of_any_age();
    const auto source = place_of(from).key;
    try {
      if (source && bucket_.copy(*source, target)) return true;
    } catch (const Error& error) {
      const auto found = error.system_code() == EREMOTEIO ? bucket_.object(*source) : nullptr;
      if (!found || found->info.bytes <= limit) throw;
      return false;
    }
    fail_on(from, "copy", ENOENT);
  }

  // A folder exists for as long as it has objects, and each change is durable when it returns.
  void make_folder(const Path&) const override {}
  void make_folders(const Path&) const override {}
  void sync_folder(const Path&) const override {}

  void make_draft(const Path& path, const Path& destination) const override {
    const auto scope = CachedLookups::from_now();
    const auto [lease, run, name] = held_name(path);
    // This also brings the writer's own view of the run up to date, once for each save.
    std::ignore = names_in(bucket_, {run, run});
    const std::string wanted = held_name(destination).name;
    const auto listing = bucket_.list(run);
    const bool has_objects =
        listing->names.folders.contains(wanted) || listing->names.files.contains(wanted);
    lease->update([&](Head& head) {
      // No prefix is used twice, so a late request of another attempt cannot harm this one.
      const bool is_used =
          has_objects || head.claims(wanted) || std::ranges::count(head.retired, wanted) > 0;
      head.set(name, {.prefix = is_used ? text(wanted, upload_infix, random_token()) : wanted,
                      .is_draft = true});
      for (const auto& [other, entry] : Head(head).names) {
        const bool is_emptied = !is_private_name(other) && entry.link.empty() &&
                                !listing->names.folders.contains(*Path(entry.prefix).begin());
        if (is_emptied) head.retire(other);
      }
    });
  }

  void make_link(const Path& path, const Path& target) const override {
    const auto [lease, run, name] = held_name(path);
    lease->update([&](Head& head) { head.set(name, {.link = target}); });
  }

  void rename(const Path& from, const Path& to) const override {
    const CachedLookups scope;
    const Place source = place_of(from, LastLink::keep);
    const FileType found = type_of(bucket_, source);
    if (found == FileType::not_found) fail_on(from, "move", ENOENT);
    if (found == FileType::regular) {
      if (!bucket_.copy(source.key.value_or(""), key_to_write(to))) fail_on(from, "move", ENOENT);
      return delete_keys(source, {source.key.value_or("")});
    }
    const Place target = place_of(to, LastLink::keep);
    const HeldRuns::Name old_name = held_name(from);
    const HeldRuns::Name new_name = held_name(to);
    // A user's folder in a step is the only kind whose objects have to move.
    if (source.entry != nullptr && !source.is_entry) {
      for (const std::string& name : list(from)) rename(from / name, to / name);
      return;
    }
    const FileType replaced = type_of(bucket_, target);
    if (replaced == FileType::directory && !list(to).empty())
      fail_on(to, text("move ", from.native(), " to"), ENOTEMPTY);
    old_name.lease->update([&](Head& head) {
      Head::Entry entry = take_entry(head, old_name.name, source);
      head.retire(new_name.name);
      head.set(new_name.name, std::move(entry));
    });
    if (replaced == FileType::regular) delete_keys(target, {target.key.value_or("")});
  }

  bool exchange(const Path& a, const Path& b) const override {
    const CachedLookups scope;
    const Place first = place_of(a, LastLink::keep);
    const Place second = place_of(b, LastLink::keep);
    const HeldRuns::Name first_name = held_name(a);
    const HeldRuns::Name second_name = held_name(b);
    first_name.lease->update([&](Head& head) {
      Head::Entry of_first = take_entry(head, first_name.name, first);
      head.set(first_name.name, take_entry(head, second_name.name, second));
      head.set(second_name.name, std::move(of_first));
    });
    return true;
  }

  bool remove(const Path& path) const override {
    const CachedLookups scope;
    const Place place = place_of(path, LastLink::keep);
    const FileType found = type_of(bucket_, place);
    if (found == FileType::regular) delete_keys(place, {place.key.value_or("")});
    if (found == FileType::directory && !list(path).empty()) return false;
    remove_entry(path, place);
    return true;
  }

  bool remove_files(const Path& folder, std::span<const std::string> names) const override {
    const CachedLookups scope;
    const Place place = place_of(folder);
    if (!place.key || names.empty()) return true;
    // Listed now, the folder is known to be empty afterwards.
    std::ignore = bucket_.list(*place.key);
    std::vector<std::string> keys;
    for (const std::string& name : names.first(names.size() - 1))
      keys.push_back(join_key(*place.key, name));
    delete_keys(place, keys);
    delete_keys(place, {join_key(*place.key, names.back())});
    return true;
  }

  bool remove_tree(const Path& path) const override {
    const auto scope = CachedLookups::from_now();
    const Place place = place_of(path, LastLink::keep);
    if (!place.key || type_of(bucket_, place) != FileType::directory) return remove(path);
    std::vector<std::string> keys;
    add_keys_below(bucket_, *place.key, keys);
    // A draft's prefix has a step's name, so a user may have put files there too.
    if (place.is_entry && place.entry->is_draft) keep_only_ours(bucket_, keys);
    delete_keys(place, keys);
    remove_entry(path, place);
    return true;
  }

  std::unique_ptr<DirectoryLock> lock(const Path& private_folder) const override {
    return std::make_unique<ObjectLock>(bucket_, held_, Url(private_folder.parent_path()).key);
  }

  bool is_locked(const Path& private_folder) const override {
    bool locked = false;
    // This only decides on a warning.
    std::ignore = attempt([&] {
      locked = Lease::is_held_by_another_process(bucket_, Url(private_folder.parent_path()).key);
    });
    return locked;
  }

  void release_locks() const {
    for (const auto& [run, lease] : held_.all()) lease->release();
  }

  // The writers only checksum and queue blocks, or wait for copies on the server.
  WriteParallelism write_parallelism(const Path&) const override {
    return {.writers = 8, .needs_order = true};
  }

 private:
  Place place_of(const Path& path, LastLink last = LastLink::follow) const {
    return locate(bucket_, Url(path).key, last);
  }

  HeldRuns::Name held_name(const Path& path) const {
    if (auto found = held_.above(Url(path).key)) return std::move(*found);
    fail(Kind::invalid, path.native(),
         " is not below the directory that this job saves to; in an object store, give a name "
         "below that");
  }

  std::string key_to_write(const Path& path) const {
    // A draft never changes its prefix, so any head that has it will do.
    if (path.native().find("headrace/") != std::string::npos) {
      const auto scope = CachedLookups::of_any_age();
      const Place known = place_of(path);
      if (known.key && known.entry != nullptr && known.entry->is_draft) return *known.key;
    }
    const CachedLookups scope;
    const auto key = place_of(path).key;
    if (!key) fail_on(path, "create", ENOENT);
    return *key;
  }

  // Takes a folder or a link out of the head, which may be later than the one that `place` is from.
  Head::Entry take_entry(Head& head, const std::string& name, const Place& place) const {
    if (auto node = head.names.extract(name)) return std::move(node.mapped());
    if (place.key != place.path || head.claims(name))
      fail_on(bucket_.url_of(place.path), "move", ENOENT);
    return {name};
  }

  void remove_entry(const Path& path, const Place& place) const {
    if (!place.is_entry || place.entry->deleted != 0) return;
    const HeldRuns::Name held = held_name(path);
    held.lease->update([&](Head& head) { head.remove(held.name); });
  }

  // A folder of the head may be emptied only by the writer, and only once no late write of the head
  // can give it another name. A finished step passes through the private folder to replace one.
  void delete_keys(const Place& place, const std::vector<std::string>& keys) const {
    const auto held = held_.above(place.path);
    if (place.entry != nullptr && held && is_private_name(held->name)) {
      held->lease->settle();
      held->lease->refuse_overtaken();
      const auto scope = CachedLookups::of_any_age();
      if (!held->lease->is_named_in(place.head.get()) ||
          locate(bucket_, place.path).key != place.key)
        fail_on(bucket_.url_of(place.path), "delete", EBUSY);
    }
    bucket_.remove(keys);
  }

  mutable Bucket bucket_;
  mutable HeldRuns held_;
};

std::atomic<ObjectClientFactory> client_factory = nullptr;

struct OpenBuckets {
  std::mutex mutex;
  std::map<std::string, ObjectStorage> by_url;
};

const Storage& storage_of_bucket(const std::string& url) {
  auto& open = per_process<OpenBuckets>();
  const std::scoped_lock lock(open.mutex);
  if (const auto found = open.by_url.find(url); found != open.by_url.end()) return found->second;
  return open.by_url.try_emplace(url, url, client_factory.load()(url)).first->second;
}

}  // namespace

void use_object_clients(ObjectClientFactory factory) noexcept {
  client_factory = factory;
  set_bucket_storage(storage_of_bucket);
}

void release_object_locks() {
  auto& open = per_process<OpenBuckets>();
  std::unique_lock lock(open.mutex);
  for (const auto& [url, storage] : open.by_url) {
    lock.unlock();  // A bucket is never removed, so the loop can go on afterwards.
    storage.release_locks();
    lock.lock();
  }
}

}  // namespace headrace
