#pragma once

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

// Writes a set of tensors to their files. Each block is written as soon as it is staged.
class FileSetWriter {
 public:
  FileSetWriter(SavePlan plan, std::span<const DeviceUse> uses, const CheckpointerOptions& options,
                SaveResources& resources, std::optional<std::size_t> other_stager_bytes = {})
      : stager(std::move(plan), uses, options, resources, other_stager_bytes),
        resources_(resources) {}

  // Starts the writes, and blocks while it copies the tensors that the caller may change next.
  // `folder` is read after the task `made` has ended. `holds` must keep `folder` and this object
  // alive.
  void start(const Path& folder, const Task& made, const std::shared_ptr<const void>& holds);

  // Blocks until nothing reads the tensors or writes a file, even after a failure.
  void settle();
  // Syncs the files and returns their records, or throws the first failure. Call `settle` first.
  std::vector<FileRecord> finish();
  // Closes the files of a failed save, because a network mount cannot delete an open file.
  void close_files() { take_files(); }

  Stager stager;
  // What each file adds to the `__metadata__` of its header, if any does. Set it before `start`.
  std::vector<std::string> header_metadata;

 private:
  void open_files(const Path& folder);
  void cancel_files();
  std::vector<std::unique_ptr<WritableFile>> take_files();
  // Queues the write of a block. It may be called on any thread.
  void write_when_ready(StagedBlock staged, const std::shared_ptr<const void>& holds);

  SaveResources& resources_;
  std::vector<FileRecord> records_;
  std::mutex files_mutex_;  // The writes need none, since they follow `opened_`.
  std::vector<std::unique_ptr<WritableFile>> files_;
  bool is_cancelled_ = false;
  Task opened_;

  std::mutex mutex_;
  std::vector<Task> writes_;
};

}  // namespace headrace
