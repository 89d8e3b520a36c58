#include "storage/object/leftovers.h"

#include <algorithm>
#include <nlohmann/json.hpp>

namespace headrace {
namespace {

// A user may have put a step back under a retired prefix. If the server copied it there, its
// objects are marked as ours, so only a missing file tells late uploads from it.
bool holds_users_step(Bucket& bucket, const std::string& prefix) {
  const std::string key = join_key(prefix, "manifest.json");
  auto manifest = bucket.object(key, 1);
  if (!manifest) return false;
  if (!manifest->info.is_ours) return true;
  manifest = bucket.object(key, manifest->info.bytes);
  if (!manifest) return false;
  std::vector<std::string> keys;
  add_keys_below(bucket, prefix, keys);
  std::ranges::sort(keys);
  try {
    const auto stored = nlohmann::json::parse(manifest->start);
    return std::ranges::all_of(stored.at("files"), [&](const nlohmann::json& file) {
      return std::ranges::binary_search(keys, join_key(prefix, file.at("name").get<std::string>()));
    });
  } catch (const nlohmann::json::exception&) {
    return true;  // No upload of ours leaves a damaged manifest.
  }
}

}  // namespace

// NOLINTNEXTLINE(misc-no-recursion): a key has at most 1,024 bytes
void add_keys_below(Bucket& bucket, const std::string& prefix, std::vector<std::string>& keys) {
  const auto listing = bucket.list(prefix);
  for (const auto& [name, info] : listing->names.files) keys.push_back(join_key(prefix, name));
  for (const std::string& name : listing->names.folders)
    add_keys_below(bucket, join_key(prefix, name), keys);
}

void keep_only_ours(Bucket& bucket, std::vector<std::string>& keys) {
  bucket.in_parallel(keys.size(), [&](std::size_t i) {
    const auto found = bucket.client().get(keys[i], 0, 0, [](std::string_view) {});
    if (found && !found->is_ours) keys[i].clear();
  });
  std::erase(keys, "");
}

bool holds_late_uploads(Bucket& bucket, const std::string& prefix) {
  if (holds_users_step(bucket, prefix)) return false;
  std::vector<std::string> keys;
  add_keys_below(bucket, prefix, keys);
  keep_only_ours(bucket, keys);
  return !keys.empty();
}

}  // namespace headrace
