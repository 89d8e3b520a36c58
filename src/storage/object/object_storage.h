// The Storage of S3, GCS and Azure.
//
// Files are objects, which never move. A folder is a prefix, and the run's head object says which
// folder has which prefix: see head.h. So folders are renamed atomically, and only by the holder of
// the lock, and the code that commits and deletes steps on a disk does so here too. Objects that no
// head mentions, such as those of a run that was uploaded, appear under their own keys.
#pragma once

#include <functional>
#include <memory>
#include <string>

#include "storage/object/object_client.h"
#include "storage/storage.h"

namespace headrace {

// Returns the client for a bucket's URL, such as "s3://runs". It makes no request.
using ObjectClientFactory = std::unique_ptr<ObjectClient> (*)(const std::string& bucket);

// Makes `storage_for` take URLs. Each process makes one client for each bucket, at its first use.
void use_object_clients(ObjectClientFactory factory) noexcept;

// Frees the runs that this process still holds, so that the next job need not wait for their leases
// to end. Call it at exit, when no save is in flight.
void release_object_locks();

}  // namespace headrace
