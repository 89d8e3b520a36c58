#include "storage/parallelism.h"

#include <algorithm>
#include <array>
#include <system_error>

namespace headrace {
namespace {

// Four writes in flight fill a disk's queue.
constexpr unsigned writers_per_disk = 4;
constexpr unsigned most_writers = 16;

// A write to these waits for a server. Most of them give a file to one server, or lock it for each
// write.
constexpr auto remote_types =
    std::to_array<std::string_view>({"9p", "beegfs", "ceph", "cifs", "fuse", "gpfs", "lustre",
                                     "nfs", "nfs4", "panfs", "smb3", "virtiofs", "wekafs"});
// A write to these is a copy by the processor, under the lock of the file.
constexpr auto memory_types = std::to_array<std::string_view>({"ramfs", "tmpfs"});

}  // namespace

WriteParallelism write_parallelism_of(std::string_view mount_type, unsigned disks, unsigned cores) {
  const std::string_view type = mount_type.substr(0, mount_type.find('.'));  // as in "fuse.juicefs"
  if (std::ranges::count(remote_types, type) > 0)
    return {std::clamp(2 * cores, most_writers / 2, most_writers), true};
  if (std::ranges::count(memory_types, type) > 0)
    return {std::clamp(cores / 2, 2U, most_writers / 2), true};
  return {std::clamp(std::min(disks * writers_per_disk, 2 * cores), writers_per_disk, most_writers),
          false};
}

// NOLINTNEXTLINE(misc-no-recursion): block devices are stacked only a few deep
unsigned disks_under(const Path& device) {
  unsigned disks = 0;
  std::error_code error;
  for (std::filesystem::directory_iterator each(device / "slaves", error);
       !error && each != end(each); each.increment(error)) {
    disks += disks_under(each->path());
  }
  return std::max(disks, 1U);
}

}  // namespace headrace
