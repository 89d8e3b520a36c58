// The URLs of object stores. They are held in a Path, as "s3://bucket/key".
#pragma once

#include <string>

#include "storage/storage.h"

namespace headrace {

// Returns whether the path starts with the scheme of an object store, in any spelling.
bool is_url(const Path& path) noexcept;

struct Url {
  // Accepts a URL as people type it, and after a path class has dropped one of its two slashes.
  // Throws if it has no bucket, or holds credentials. No error repeats those.
  explicit Url(const Path& path);

  [[nodiscard]] Path path() const { return key.empty() ? bucket : bucket + "/" + key; }

  std::string bucket;  // with its scheme, as in "s3://runs"
  std::string key;     // with no empty, "." or ".." parts
};

// Throws if the path is any kind of URL.
void refuse_url(const Path& path);

// Returns an object store's URL in its usual form, or else the absolute path. Other URLs throw.
Path absolute_location(const Path& path);

// Sets the function through which `storage_for` finds the store of a URL's bucket.
void set_bucket_storage(const Storage& (*find)(const std::string& bucket)) noexcept;
const Storage& storage_for_url(const Path& path);

}  // namespace headrace
