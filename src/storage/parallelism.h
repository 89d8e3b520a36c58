// How many writes a file system takes at once, and whether they may go to one file.
#pragma once

#include <string_view>

#include "storage/storage.h"

namespace headrace {

// Decides for a mount of this type, as /proc/mounts names it, that lies on so many disks.
WriteParallelism write_parallelism_of(std::string_view mount_type, unsigned disks, unsigned cores);

// Counts the disks under a block device, through RAID and the device mapper. `device` is its folder
// in sysfs. The result is 1 if sysfs does not say.
unsigned disks_under(const Path& device);

}  // namespace headrace
