#include "storage/mount.h"

#include <mntent.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <memory>
#include <string_view>
#include <system_error>
#include <thread>
#include <utility>

#include "base/errors.h"
#include "base/process.h"
#include "storage/parallelism.h"

namespace headrace {
namespace {

struct Mount {
  std::string source;
  std::string point;
  std::string type;
};

constexpr const char* copies_to_rename = "cannot rename a folder atomically";

// Mounts of object stores, by their type or source, and what each lacks.
constexpr auto unsafe_mounts = std::to_array<std::pair<std::string_view, const char*>>({
    {"mountpoint-s3", "takes only sequential writes, and cannot rename a folder"},
    {"s3fs", copies_to_rename},
    {"goofys", copies_to_rename},
    {"geesefs", copies_to_rename},
    {"ossfs", copies_to_rename},
    {"rclone", "acknowledges a sync before it has uploaded the file"},
});

// All members are empty if the system does not list its mounts.
Mount mount_of(const Path& path) {
  std::error_code unknown;
  const std::string real = weakly_canonical(path, unknown).native() + "/";
  const std::unique_ptr<FILE, int (*)(FILE*)> table(setmntent("/proc/self/mounts", "re"),
                                                    endmntent);
  Mount found;
  mntent entry{};
  std::array<char, 8192> line{};
  while (table && getmntent_r(table.get(), &entry, line.data(), line.size()) != nullptr) {
    const std::string point = entry.mnt_dir;
    // Of two mounts at one point, the later hides the earlier.
    if (real.starts_with(point == "/" ? point : point + "/") &&
        point.size() >= found.point.size()) {
      found = {entry.mnt_fsname, point, entry.mnt_type};
    }
  }
  return found;
}

std::string name_of_mount(const Mount& mount) {
  return text("the ", mount.type == "fuse" ? mount.source : mount.type, " mount ", mount.point);
}

}  // namespace

std::string describe_mount(const Path& path) { return name_of_mount(mount_of(path)); }

WriteParallelism write_parallelism_at(const Path& directory) {
  const Mount mount = mount_of(directory);
  // The source may be a link, as those in /dev/mapper are.
  std::error_code unknown;
  const Path device =
      mount.source.starts_with("/dev/") ? canonical(Path(mount.source), unknown) : "";
  const unsigned disks = device.empty() ? 1 : disks_under("/sys/class/block" / device.filename());
  return write_parallelism_of(mount.type, disks, usable_cores());
}

void refuse_unsafe_mount(const Path& directory) {
  const Mount mount = mount_of(directory);
  for (const auto& [name, lack] : unsafe_mounts) {
    if (mount.source != name && mount.type != text("fuse.", name)) continue;
    throw Error(Kind::storage,
                text(directory.native(), " is on ", name_of_mount(mount), ", which ", lack,
                     ", so a checkpoint there could be lost; save to a local disk, NFS or Lustre, "
                     "or give the bucket's own URL, such as s3://bucket/run"),
                EOPNOTSUPP);
  }
}

bool is_deleted_but_open(std::string_view name) {
  return name.starts_with(".nfs") || name.starts_with(".fuse_hidden") ||
         name.starts_with(".smbdelete") || name.starts_with(".__smb");
}

bool await_visible(const std::function<bool()>& is_visible, std::chrono::nanoseconds limit) {
  const auto end = std::chrono::steady_clock::now() + limit;
  while (!is_visible()) {
    if (std::chrono::steady_clock::now() >= end) return false;
    std::this_thread::sleep_for(std::chrono::milliseconds(20));
  }
  return true;
}

std::chrono::nanoseconds visibility_limit(bool same_path, std::chrono::nanoseconds timeout) {
  return std::min<std::chrono::nanoseconds>(
      timeout / 2, same_path ? longest_stale_view : std::chrono::seconds(2));
}

}  // namespace headrace
