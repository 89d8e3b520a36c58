#pragma once

#include <chrono>
#include <cstddef>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <vector>

#include "checkpoint/format/manifest.h"
#include "checkpoint/save/save_resources.h"
#include "checkpoint/save/stager.h"
#include "storage/storage.h"

namespace headrace {

// Some tensors on their way into files: each block is written as soon as it is staged.
//
// But writing takes a core too, the kernel's or a hypervisor's, and with just one to spare, doing
// both at once takes the job's. So there they take turns, if storage is so slow that their overlap
// would gain little.
class Batch {
 public:
  Batch(Layout layout, std::span<const DeviceUse> uses, const CheckpointerOptions& options,
        SaveResources& resources, std::optional<std::size_t> staged_beside = {})
      : snapshot(std::move(layout), uses, options, resources, staged_beside),
        resources_(resources) {}

  // Blocks while it copies what the caller may change next. `folder` is read once `made` has ended,
  // and `holds` must keep both that and this object alive.
  void start(const Path& folder, const Task& made, const std::shared_ptr<const void>& holds);

  // Blocks until nothing reads the tensors or writes a file any more, whatever has failed.
  void settle();
  // After that: throws any failure, or syncs the files and gives their records.
  std::vector<FileRecord> finish();
  // A network mount cannot delete a file that is open.
  void close_files() { files_.clear(); }

  Snapshot snapshot;

 private:
  using Clock = std::chrono::steady_clock;

  void open_files(const Path& folder);
  void accept(Staged staged, const std::shared_ptr<const void>& holds);
  // Under the mutex.
  void write_when_ready(Staged staged, const std::shared_ptr<const void>& holds);

  SaveResources& resources_;
  std::vector<FileRecord> records_;
  std::vector<std::unique_ptr<WritableFile>> files_;
  Task opened_;

  bool takes_turns_ = false;

  std::mutex mutex_;
  std::size_t accepted_ = 0;
  std::vector<Staged> unwritten_;
  Clock::time_point first_write_at_;
  std::vector<Task> writes_;
};

}  // namespace headrace
