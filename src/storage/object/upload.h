#pragma once

#include <cstdint>
#include <memory>
#include <string>

#include "storage/object/bucket.h"

namespace headrace {

// Returns a file that becomes the object `key`. If its size is given, a thread of its own uploads
// the bytes in order as they come. If `bytes` is 0, they are kept until `finish`, which then fails
// if there is such an object with other content.
std::unique_ptr<WritableFile> start_upload(Bucket& bucket, std::string key, std::uint64_t bytes);

}  // namespace headrace
