// Reads the files and folders of a bucket.
#pragma once

#include "storage/object/bucket.h"

namespace headrace {

// `path` is what errors name. The caller of the first has a CachedLookups.
std::unique_ptr<RandomAccessFile> open_object(Bucket& bucket, const Path& path,
                                              const std::optional<std::string>& key);
std::unique_ptr<Folder> open_prefix(Bucket& bucket, const Path& path, const std::string& prefix);

}  // namespace headrace
