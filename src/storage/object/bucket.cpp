#include "storage/object/bucket.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <cerrno>
#include <semaphore>
#include <thread>
#include <utility>
#include <vector>

#include "base/errors.h"
#include "base/process.h"

namespace headrace {
namespace {

using namespace std::chrono_literals;

constexpr auto services = std::to_array<Service>({
    {"s3", 5ULL << 30, 0ms},
    {"gs", 5ULL << 30, 1000ms},
    // A copy there may go on after its reply, so it would not be durable.
    {"az", 0, 0ms},
});

// A lookup also fetches this much of an object, which is all of a usual manifest or header.
constexpr std::size_t least_start_bytes = 64 << 10;
constexpr std::size_t most_start_bytes = 64 << 20;  // of all objects together
constexpr std::size_t most_head_bytes = 64 << 20;
constexpr std::size_t most_answers = 100'000;
constexpr std::size_t most_lookups_at_once = 32;

thread_local bool is_lookup_thread = false;

}  // namespace

std::pair<std::string, std::string> parent_and_name(const std::string& key) {
  const std::size_t slash = key.rfind('/');
  if (slash == std::string::npos) return {"", key};
  return {key.substr(0, slash), key.substr(slash + 1)};
}

Bucket::Bucket(std::string url, std::unique_ptr<ObjectClient> client)
    : url_(std::move(url)),
      service_(*std::ranges::find(services, url_.substr(0, url_.find(':')), &Service::scheme)),
      client_(std::move(client)) {}

template <typename Value>
const std::shared_ptr<Value>* Bucket::recent(const Answers<Value>& answers,
                                             const std::string& key) {
  const auto found = answers.find(key);
  if (found == answers.end() || found->second.asked < CachedLookups::oldest()) return nullptr;
  const auto& value = found->second.value;
  return value ? &*value : nullptr;
}

template <typename Value>
void Bucket::keep(Answer<Value>& answer, std::shared_ptr<Value> value, Clock::time_point asked) {
  if (asked < std::max(answer.asked, answer.changed)) return;
  answer.value = std::move(value);
  answer.asked = asked;
}

std::optional<bool> Bucket::folder_exists(const std::string& prefix) const {
  if (const auto* own = recent(listings_, prefix)) return !(*own)->names.empty();
  for (std::string each = prefix; !each.empty();) {
    const auto [parent, name] = parent_and_name(each);
    if (const auto* listing = recent(listings_, parent)) {
      const bool is_listed = (*listing)->names.folders.contains(name);
      return is_listed && each != prefix ? std::nullopt : std::optional(is_listed);
    }
    each = parent;
  }
  return std::nullopt;
}

// Returns what the listings say of an object.
std::optional<std::shared_ptr<const Bucket::Object>> Bucket::listed_object(
    const std::string& key) const {
  const auto [parent, name] = parent_and_name(key);
  if (const auto* listing = recent(listings_, parent)) {
    const auto& files = (*listing)->names.files;
    const auto found = files.find(name);
    return found == files.end() ? nullptr : std::make_shared<const Object>(Object{found->second});
  }
  if (folder_exists(parent) == false) return nullptr;
  return std::nullopt;
}

std::shared_ptr<const Bucket::Object> Bucket::object(const std::string& key, std::size_t bytes) {
  const auto suffices = [&](const std::shared_ptr<const Object>& known) {
    return !known || known->start.size() >= std::min(bytes, known->info.bytes);
  };
  std::unique_lock lock(mutex_);
  const auto* own = recent(objects_, key);
  const auto listed = listed_object(key);
  // An object that is listed is looked for again, even if it was lately absent.
  if (own != nullptr && suffices(*own) && (*own || !listed)) return *own;
  if (listed && suffices(*listed)) return *listed;
  lock.unlock();

  const auto asked = Clock::now();
  std::string start;
  const auto info = client_->get(key, 0, std::max(bytes, least_start_bytes),
                                 [&](std::string_view data) { start += data; });
  auto found = info ? std::make_shared<const Object>(Object{*info, std::move(start)}) : nullptr;
  if (listed && !found) CachedLookups::renew();
  lock.lock();
  keep(objects_[key], found, asked);
  limit_memory(key, found ? found->start.size() : 0);
  return found;
}

std::optional<std::shared_ptr<const Head>> Bucket::known_head(const std::string& run) {
  const std::scoped_lock lock(mutex_);
  if (const auto* known = recent(heads_, run)) return *known;
  if (listed_object(join_key(run, head_name)) == std::shared_ptr<const Object>()) return nullptr;
  return std::nullopt;
}

std::shared_ptr<const Head> Bucket::head(const std::string& run) {
  if (auto known = known_head(run)) return std::move(*known);
  const auto asked = Clock::now();
  std::string content;
  std::shared_ptr<Head> found;
  if (const auto info = client_->get(join_key(run, head_name), 0, most_head_bytes,
                                     [&](std::string_view data) { content += data; })) {
    found = std::make_shared<Head>(Head::parse(content, url_of(run)));
    found->info = *info;
  }
  const std::scoped_lock lock(mutex_);
  if (found) {
    for (const std::string& name : ignored_entries_) found->retire(name);
  }
  keep<const Head>(heads_[run], found, asked);
  return found;
}

std::optional<bool> Bucket::is_known_folder(const std::string& prefix) {
  const std::scoped_lock lock(mutex_);
  return folder_exists(prefix);
}

std::shared_ptr<const Bucket::Listing> Bucket::list(const std::string& prefix) {
  auto listing = std::make_shared<Listing>();
  std::unique_lock lock(mutex_);
  if (const auto* known = recent(listings_, prefix)) return *known;
  const std::optional<bool> exists = folder_exists(prefix);
  if (exists == false) return listing;
  if (const auto head = heads_.find(prefix); head != heads_.end()) {
    if (const auto earlier = head->second.value.value_or(nullptr))
      listing->earlier_nonce = earlier->nonce;
  }
  lock.unlock();

  const auto asked = Clock::now();
  listing->names = client_->list(prefix);
  listing->received = Clock::now();
  if (exists == true && listing->names.empty()) CachedLookups::renew();
  lock.lock();
  keep(listings_[prefix], listing, asked);
  limit_memory(prefix, 0);
  return listing;
}

void Bucket::create(const std::string& key, std::string_view content) {
  // A retry fails if only the reply to the first try was lost, so each failure is checked.
  for (int tries = 3;;) {
    try {
      return note_written(key, {client_->put(key, content, ""), std::string(content)});
    } catch (const Error& error) {
      if (error.system_code() != EEXIST && error.system_code() != EREMOTEIO) throw;
      const auto scope = CachedLookups::from_now();
      const auto found = object(key, content.size());
      if (found && found->info.bytes == content.size() && found->start == content)
        return note_written(key, *found);
      if (found) fail_on(url_of(key), "create", EEXIST);
      if (--tries == 0) throw Error(Kind::storage, error.what(), EREMOTEIO);
    }
  }
}

bool Bucket::copy(const std::string& from, const std::string& to) {
  if (!client_->copy(from, to)) return false;
  const std::scoped_lock lock(mutex_);
  note_changes({&to, 1}, std::make_shared<const Object>());
  // The copy's size and ETag are not known.
  objects_[to].value.reset();
  listings_[parent_and_name(to).first].value.reset();
  return true;
}

void Bucket::remove(std::span<const std::string> keys) {
  if (keys.empty()) return;
  client_->remove(keys);
  const std::scoped_lock lock(mutex_);
  note_changes(keys, nullptr);
}

void Bucket::note_written(const std::string& key, Object object) {
  const std::size_t bytes = object.start.size();
  const std::scoped_lock lock(mutex_);
  note_changes({&key, 1}, std::make_shared<const Object>(std::move(object)));
  limit_memory(key, bytes);
}

void Bucket::note_head(const std::string& run, std::shared_ptr<const Head> head,
                       Clock::time_point sent) {
  const std::scoped_lock lock(mutex_);
  note_changes(std::array{join_key(run, head_name)},
               std::make_shared<const Object>(Object{head->info}));
  Answer<const Head>& answer = heads_[run];
  answer = {std::move(head), std::max(sent, answer.asked), Clock::now()};
}

void Bucket::note_no_head(const std::string& run) {
  const std::scoped_lock lock(mutex_);
  Answer<const Head>& answer = heads_[run];
  if (!answer.value.value_or(nullptr)) keep<const Head>(answer, nullptr, Clock::now());
}

void Bucket::ignore_entry(const std::string& run, const std::string& name) {
  const std::scoped_lock lock(mutex_);
  ignored_entries_.insert(name);
  auto& known = heads_[run].value;
  if (!known || !*known) return;
  auto head = std::make_shared<Head>(**known);
  head->retire(name);
  known = std::move(head);
}

// Returns a listing to change in place, if one is known.
ObjectListing* Bucket::change_listing(const std::string& prefix, std::set<std::string>& copied) {
  Answer<Listing>& answer = listings_[prefix];
  answer.changed = Clock::now();
  if (!answer.value) return nullptr;
  // Another thread may be reading the listing, without the mutex.
  if (copied.insert(prefix).second) *answer.value = std::make_shared<Listing>(**answer.value);
  return &(*answer.value)->names;
}

// Records that each key now has this object, or none.
void Bucket::note_changes(std::span<const std::string> keys,
                          const std::shared_ptr<const Object>& object) {
  std::set<std::string> copied;
  for (const std::string& key : keys) {
    auto [prefix, name] = parent_and_name(key);
    ObjectListing* listing = change_listing(prefix, copied);
    if (listing != nullptr) {
      listing->files.erase(name);
      if (object) listing->files.emplace(name, object->info);
    }
    while (!prefix.empty() && (object || (listing != nullptr && listing->empty()))) {
      std::tie(prefix, name) = parent_and_name(prefix);
      listing = change_listing(prefix, copied);
      if (listing == nullptr) continue;
      object ? void(listing->folders.insert(name)) : void(listing->folders.erase(name));
    }
    const auto now = Clock::now();
    objects_[key] = {object, now, now};
  }
}

void Bucket::forget(const std::string& prefix) {
  const auto is_near = [&](const auto& each) {
    return each.first.starts_with(prefix) || prefix.starts_with(each.first);
  };
  const std::scoped_lock lock(mutex_);
  std::erase_if(objects_, is_near);
  std::erase_if(listings_, is_near);
}

void Bucket::limit_memory(const std::string& key, std::size_t added_bytes) {
  if (added_bytes > 0) starts_.emplace_back(key, added_bytes);
  for (start_bytes_ += added_bytes; start_bytes_ > most_start_bytes; starts_.pop_front()) {
    start_bytes_ -= starts_.front().second;
    const auto found = objects_.find(starts_.front().first);
    if (found == objects_.end()) continue;
    if (const auto object = found->second.value.value_or(nullptr))
      found->second.value = std::make_shared<const Object>(Object{object->info});
  }
  if (objects_.size() + listings_.size() + heads_.size() < most_answers) return;
  objects_.clear();
  listings_.clear();
  std::erase_if(heads_, [](const auto& each) { return !each.second.value.value_or(nullptr); });
}

void Bucket::in_parallel(std::size_t count, const std::function<void(std::size_t)>& work) const {
  if (count <= 1 || is_lookup_thread) {
    for (std::size_t i = 0; i < count; ++i) work(i);
    return;
  }
  std::vector<std::exception_ptr> failures(count);
  std::atomic<std::size_t> next = 0;
  const bool serves_program = !is_our_thread();
  std::atomic<bool> is_interrupted = false;
  std::counting_semaphore<most_lookups_at_once> ended(0);
  const auto take_turns = [&, since = CachedLookups::oldest()] {
    if (serves_program) ObjectClient::is_abandoned = &is_interrupted;
    const CachedLookups scope(since);
    is_lookup_thread = true;
    for (std::size_t i = next++; i < count; i = next++) {
      failures[i] = attempt([&] { work(i); });
      if (failures[i]) next = count;
    }
    ended.release();
  };
  std::vector<std::thread> threads;
  threads.reserve(most_lookups_at_once);
  const auto unstarted = attempt([&] {
    while (threads.size() < std::min(count, most_lookups_at_once))
      threads.push_back(start_thread("store lookup", take_turns));
  });
  std::exception_ptr interrupt;
  client_->let_others_run([&] {
    interrupt = attempt([&] {
      for (std::size_t i = 0; serves_program && i < threads.size(); ++i) {
        while (!ended.try_acquire_for(50ms)) client_->allow_interrupt();
      }
    });
    is_interrupted = interrupt != nullptr;
    std::ranges::for_each(threads, &std::thread::join);
  });
  if (interrupt) std::rethrow_exception(interrupt);
  if (threads.empty()) std::rethrow_exception(unstarted);
  for (const std::exception_ptr& failure : failures) {
    if (failure) std::rethrow_exception(failure);
  }
}

}  // namespace headrace
