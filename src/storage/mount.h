// What differs between a local disk and a shared file system, beyond single calls.
#pragma once

#include <chrono>
#include <functional>
#include <string>

#include "storage/storage.h"

namespace headrace {

// Names the mount that holds `path`, as in "the fuse.s3fs mount /data".
std::string describe_mount(const Path& path);

// Returns how the mount that holds `directory`, which need not exist, is written fastest.
WriteParallelism write_parallelism_at(const Path& directory);

// Throws if `directory`, which need not exist, is on a mount that is known to lack atomic renames
// of folders or durable syncs.
void refuse_unsafe_mount(const Path& directory);

// Returns whether this is the name under which a network mount keeps a deleted file that is open.
bool is_deleted_but_open(std::string_view name);

// NFS may go on for this long denying a name that another machine has made.
inline constexpr std::chrono::seconds longest_stale_view{60};

// Blocks until `is_visible` holds, for at most `limit`, and says whether it did.
bool await_visible(const std::function<bool()>& is_visible, std::chrono::nanoseconds limit);

// How long a rank waits to see what rank 0 sees. If the two were given different paths, those are
// more likely different directories than stale views of one.
std::chrono::nanoseconds visibility_limit(bool same_path, std::chrono::nanoseconds timeout);

}  // namespace headrace
