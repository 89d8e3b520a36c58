#pragma once

#include <array>
#include <atomic>
#include <chrono>
#include <deque>
#include <exception>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "checkpoint/save/file_set_writer.h"
#include "checkpoint/save/reuse_plan.h"

namespace headrace {

// Gives one set of a rank's tensors their files in a step. A full save writes them all with one
// FileSetWriter. An incremental save has one for the tensors that keep changing, which starts at
// once, and one for the changed parts of each HashTime. It duplicates the other parts.
class StateWriter {
 public:
  struct Context {
    const CheckpointerOptions& options;
    SaveResources& resources;
    const SaveOptions& save;
    ReuseHistory* history;  // This is null for a full save.
    int ranks;
  };

  struct Place {
    std::size_t index;  // The tensor's index in the whole state.
    std::size_t file;
    std::uint64_t offset;
  };

  struct Written {
    std::vector<FileRecord> files;
    std::vector<Place> places;
    std::optional<std::size_t> first_with_nan;
  };

  // Stager describes `other_stager_bytes`.
  StateWriter(SavePlan plan, FileSet set, const Context& context,
              std::optional<std::size_t> other_stager_bytes);

  [[nodiscard]] const SavePlan& plan() const;
  [[nodiscard]] std::size_t staging_bytes() const noexcept { return staging_bytes_; }

  // FileSetWriter and Stager describe these.
  void start(const Path& folder, const Task& made, const std::shared_ptr<const void>& holds);
  void fence(std::span<const Stream> streams);
  [[nodiscard]] bool fence_ready(std::chrono::nanoseconds timeout) const;
  void settle();
  Written finish();
  void close_files();

  // Tells the history what the step holds. Call it when the save has ended, and say whether it is
  // known to have committed.
  void record(bool is_committed);

 private:
  // The index of each writer in `writers_`.
  enum Writer : std::uint8_t { without_parts, parts_at_call, parts_after_call, writer_count };

  struct StoredPart {
    PlannedPart planned;
    Writer writer;                     // The one that writes it, unless it has a source.
    std::shared_ptr<PartCopy> copy{};  // The copy that the step has, once it is there.
    Task duplicated{};
  };

  FileSetWriter& add_writer(Writer which, SavePlan plan);
  void start_parts(HashTime time, const Path& folder, const Task& made,
                   const std::shared_ptr<const void>& holds);
  void duplicate(StoredPart& stored, const Path& folder);
  [[nodiscard]] std::vector<PartMember> members_in(const StoredPart& stored,
                                                   const FileLayout& file) const;
  void finish_writer(Writer which);

  const Context context_;
  const FileSet set_;
  std::vector<DeviceUse> uses_;  // Each writer takes its share of their spare memory.
  const std::optional<std::size_t> other_stager_bytes_;
  std::atomic<std::size_t> staging_bytes_ = 0;
  std::array<std::optional<FileSetWriter>, writer_count> writers_;
  Written written_;
  std::exception_ptr failure_;

  // Only an incremental save has these.
  std::optional<SavePlan> whole_;
  Owners owners_;
  std::optional<ReusePlan> reuse_;
  std::deque<StoredPart> parts_;
  Task decided_;  // Ends when the last writer has started, or is not needed.
};

}  // namespace headrace
