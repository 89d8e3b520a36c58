#include "storage/object/names.h"

#include <algorithm>
#include <cerrno>
#include <ranges>
#include <set>
#include <utility>

#include "base/errors.h"
#include "storage/object/leftovers.h"
#include "storage/url.h"

namespace headrace {
namespace {

constexpr int most_links = 8;

bool is_like_step(std::string_view name) {
  return name.starts_with("step-") || name.starts_with("checkpoint-");
}

// Returns the folders above a path whose heads may bear on it, innermost first.
std::vector<std::string> possible_runs(Bucket& bucket, std::string path) {
  std::vector<std::string> runs;
  while (!path.empty()) {
    const auto [folder, name] = parent_and_name(path);
    if (is_private_name(name)) return {folder};
    // To spare a request for each step, a step's folder is taken for a run only on some sign.
    const auto scope = CachedLookups::of_any_age();
    if (!is_like_step(parent_and_name(folder).second) || is_like_step(name) ||
        bucket.known_head(folder).value_or(nullptr)) {
      runs.push_back(folder);
    }
    path = folder;
  }
  return runs;
}

std::vector<std::string> with_unknown_heads(Bucket& bucket, std::vector<std::string> runs) {
  std::erase_if(runs, [&](const std::string& run) { return bucket.known_head(run).has_value(); });
  return runs;
}

// Credentials may be good for one prefix only. If they are bad for the run too, the next request
// reports that.
std::shared_ptr<const Head> readable_head(Bucket& bucket, const std::string& run) try {
  return bucket.head(run);
} catch (const Error& error) {
  const auto scope = CachedLookups::of_any_age();
  if (error.system_code() != EACCES || bucket.known_head(run).value_or(nullptr)) throw;
  bucket.note_no_head(run);
  return nullptr;
}

// A user may name a step by the prefix that another tool shows for it.
bool is_committed_upload(const Head& head, const std::string& prefix) {
  const Head::Entry* step = head.find(prefix.substr(0, prefix.find(upload_infix)));
  return step != nullptr && step->prefix == prefix;
}

// Returns where a path below `run` leads, if the head has a say. A link is left to the caller, and
// `rest` then has what follows it in the path.
std::optional<Place> look_up(const std::shared_ptr<const Head>& head, const std::string& run,
                             const std::string& path, std::string& rest) {
  const std::string below = path.substr(run.empty() ? 0 : run.size() + 1);
  for (std::size_t end = 0; end != std::string::npos;) {
    end = below.find('/', end + 1);
    const std::string name = below.substr(0, end);
    rest = end == std::string::npos ? "" : below.substr(end + 1);
    if (const Head::Entry* entry = head->find(name)) {
      if (!entry->link.empty()) return Place{join_key(run, name), {}, head, entry, rest.empty()};
      return Place{path, join_key(join_key(run, entry->prefix), rest), head, entry, rest.empty()};
    }
    if (head->claims(name) && !is_committed_upload(*head, name)) return Place{path};
  }
  const auto next = head->names.lower_bound(below + "/");
  if (next != head->names.end() && next->first.starts_with(below + "/") &&
      !next->second.link.empty())
    return Place{.path = path, .key = path, .holds_links = true};
  return std::nullopt;
}

// Since an attempt was killed, a user may have uploaded a step of the same name. That is no draft,
// and must be neither hidden nor deleted. Returns whether there is one.
bool reveal_uploaded_steps(Bucket& bucket, const std::string& run, const Head& head,
                           const ObjectListing& listing) {
  bool has_any = false;
  for (const auto& [name, entry] : head.names) {
    if (!entry.is_draft || !listing.folders.contains(entry.prefix)) continue;
    const std::string manifest = join_key(run, entry.prefix) + "/manifest.json";
    const auto found = bucket.client().get(manifest, 0, 0, [](std::string_view) {});
    if (!found || found->is_ours) continue;
    bucket.ignore_entry(run, name);
    has_any = true;
  }
  return has_any;
}

// Lists a folder that may be a run, with a head that matches the listing.
std::pair<std::shared_ptr<const Bucket::Listing>, std::shared_ptr<const Head>> list_with_head(
    Bucket& bucket, const std::string& prefix) {
  for (;; CachedLookups::renew()) {
    const auto listing = bucket.list(prefix);
    const auto& folders = listing->names.folders;
    if (!folders.contains(parent_and_name(head_name).first)) return {listing, nullptr};
    // The head is read after the listing, so it hides every draft that the listing shows.
    const CachedLookups scope(listing->received);
    auto head = bucket.head(prefix);
    if (head && !listing->is_examined->exchange(true) &&
        reveal_uploaded_steps(bucket, prefix, *head, listing->names)) {
      head = bucket.head(prefix);
    }
    // If the listing lacks a step that the head has, it is too old, or a user deleted the step.
    const auto is_missed = [&](const auto& each) {
      return !is_private_name(each.first) && each.second.link.empty() &&
             !folders.contains(each.second.prefix.substr(0, each.second.prefix.find('/')));
    };
    if (!head || head->nonce == listing->earlier_nonce ||
        std::ranges::none_of(head->names, is_missed))
      return {listing, head};
  }
}

bool has_objects(Bucket& bucket, const std::string& prefix) {
  const std::optional<bool> known = bucket.is_known_folder(prefix);
  return known ? *known : !bucket.list(prefix)->names.empty();
}

// Changes the names in a folder of a run as the head says. `below` is its path within the run.
void apply_head(Bucket& bucket, const Head& head, const std::string& run, const std::string& below,
                std::set<std::string>& names) {
  std::erase_if(names, [&](const std::string& name) { return head.claims(join_key(below, name)); });
  const std::string start = below.empty() ? "" : below + "/";
  for (const auto& [name, entry] : head.names) {
    if (!name.starts_with(start)) continue;
    const std::string child =
        name.substr(start.size(), name.find('/', start.size()) - start.size());
    const bool is_kept_empty = is_private_name(name) && entry.deleted == 0;
    if (entry.link.empty() && !is_kept_empty && !has_objects(bucket, join_key(run, entry.prefix)))
      continue;
    names.insert(child);
  }
}

}  // namespace

Place locate(Bucket& bucket, std::string path, LastLink last) {
  for (int links = 0; links < most_links; ++links) {
    const std::vector<std::string> runs = possible_runs(bucket, path);
    const std::vector<std::string> unknown = with_unknown_heads(bucket, runs);
    bucket.in_parallel(unknown.size(), [&](std::size_t i) { readable_head(bucket, unknown[i]); });

    std::optional<Place> place;
    std::string rest;
    for (auto run = runs.begin(); !place && run != runs.end(); ++run) {
      if (const auto head = readable_head(bucket, *run)) place = look_up(head, *run, path, rest);
    }
    if (!place) return {path, path};
    if (place->entry == nullptr || place->entry->link.empty()) return std::move(*place);
    if (place->is_entry && last == LastLink::keep) return std::move(*place);
    path = Url(Path(bucket.url_of(place->path)).parent_path() / place->entry->link / rest).key;
  }
  fail_on(bucket.url_of(path), "follow the links to", ELOOP);
}

void prefetch_folder(Bucket& bucket, const std::string& path) {
  // A step's listing has to be later than the head that shows it as committed.
  if (is_like_step(parent_and_name(path).second)) return;
  const std::vector<std::string> runs = with_unknown_heads(bucket, possible_runs(bucket, path));
  if (runs.empty()) return;
  bucket.in_parallel(runs.size() + 1, [&](std::size_t i) {
    i < runs.size() ? void(readable_head(bucket, runs[i])) : void(bucket.list(path));
  });
}

FileType type_of(Bucket& bucket, const Place& place) {
  using enum FileType;
  if (!place.key) return place.entry != nullptr ? symlink : not_found;
  const std::string& key = *place.key;
  if (key.empty()) return bucket.list(key), directory;
  const auto [parent, name] = parent_and_name(place.path);
  if (place.is_entry && is_private_name(parent_and_name(parent).second)) return directory;
  if (bucket.is_known_folder(key) == true) return directory;
  if (!place.is_entry && bucket.object(key)) return regular;
  return has_objects(bucket, key) || place.holds_links ? directory : not_found;
}

std::vector<std::string> names_in(Bucket& bucket, const Place& folder) {
  if (!folder.key) return {};
  const auto [listing, own_head] = list_with_head(bucket, *folder.key);
  std::set<std::string> names = listing->names.folders;
  for (const auto& [name, info] : listing->names.files) names.insert(name);
  if (own_head) {
    for (const std::string& prefix : own_head->retired) {
      if (listing->names.folders.contains(prefix) && !own_head->claims(prefix) &&
          holds_late_uploads(bucket, join_key(*folder.key, prefix)))
        names.erase(prefix);
    }
    apply_head(bucket, *own_head, *folder.key, "", names);
  } else if (folder.entry == nullptr && !folder.path.empty()) {
    // A folder in a run may hold drafts or links.
    for (const std::string& run : possible_runs(bucket, folder.path)) {
      if (const auto head = readable_head(bucket, run))
        apply_head(bucket, *head, run, folder.path.substr(run.empty() ? 0 : run.size() + 1), names);
    }
  }
  return {names.begin(), names.end()};
}

}  // namespace headrace
