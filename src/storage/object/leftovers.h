// Finds the objects that our own requests have left in a run, among those of the user.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "storage/object/bucket.h"

namespace headrace {

// The caller of these has a CachedLookups.
void add_keys_below(Bucket& bucket, const std::string& prefix, std::vector<std::string>& keys);
void keep_only_ours(Bucket& bucket, std::vector<std::string>& keys);

// An upload that was given up and repeated may still arrive after its step has been deleted.
// Returns the keys of such objects, by their retired prefix. `listing` is that of the run.
std::map<std::string, std::vector<std::string>> late_uploads(Bucket& bucket, const std::string& run,
                                                             const Head& head,
                                                             const ObjectListing& listing);

}  // namespace headrace
