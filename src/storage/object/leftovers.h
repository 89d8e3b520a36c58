// Finds the objects that our own requests have left in a run, among those of the user.
#pragma once

#include <string>
#include <vector>

#include "storage/object/bucket.h"

namespace headrace {

// The caller of these has a CachedLookups.
void add_keys_below(Bucket& bucket, const std::string& prefix, std::vector<std::string>& keys);
void keep_only_ours(Bucket& bucket, std::vector<std::string>& keys);

// An upload that was given up and repeated may still arrive after its step has been deleted.
// Returns whether a retired prefix looks like that. So does a user's unfinished copy of the step
// from a backup, in every byte and in its metadata, so these objects are hidden but never deleted.
bool holds_late_uploads(Bucket& bucket, const std::string& prefix);

}  // namespace headrace
