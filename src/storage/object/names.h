// The folders and links of a bucket: its keys, as the heads of its runs rename and hide them.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "storage/object/bucket.h"

namespace headrace {

// Where a path leads.
struct Place {
  std::string path;  // The path itself, with the links in it followed.
  // The key of its object, or the prefix of its objects. It has none if that belongs to a folder of
  // another name, or if it is a link.
  std::optional<std::string> key{};
  // The head that has an entry for the path or for a folder above it, and that entry.
  std::shared_ptr<const Head> head{};
  const Head::Entry* entry = nullptr;
  bool is_entry = false;  // The entry is that of the path itself.
  bool holds_links = false;
};

enum class LastLink : std::uint8_t { follow, keep };

// A path here is a URL's key. The caller of these has a CachedLookups.
Place locate(Bucket& bucket, std::string path, LastLink last = LastLink::follow);
// Makes the requests of `locate`, and meanwhile lists the folder as if no head had renamed it.
void prefetch_folder(Bucket& bucket, const std::string& path);
FileType type_of(Bucket& bucket, const Place& place);
std::vector<std::string> names_in(Bucket& bucket, const Place& folder);

}  // namespace headrace
