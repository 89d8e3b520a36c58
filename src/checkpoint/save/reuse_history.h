// What one rank remembers between incremental saves: how each tensor has changed, which parts the
// latest step has, and where their copies are. It chooses the copy that a save reuses, and checks
// the copies in the background.
#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <tuple>
#include <unordered_map>
#include <vector>

#include "checkpoint/repository/catalog.h"
#include "checkpoint/repository/warnings.h"
#include "checkpoint/save/part_copy.h"

namespace headrace {

// The latest hash of something, and how many saves in a row have found another than the one before.
struct HashHistory {
  std::optional<hr_hash> latest{};
  unsigned changes = 0;

  void add(hr_hash hash) {
    changes = latest && *latest != hash ? changes + 1 : 0;
    latest = hash;
  }
  [[nodiscard]] bool keeps_changing() const noexcept { return changes >= 2; }
};

struct TensorHistory {
  HashHistory sample{};
  HashHistory whole{};
  bool has_ever_changed = false;
  // A save finds NaN only in what it writes, so such a parameter is written until it changes.
  bool has_nan = false;
  bool cannot_be_reused = false;  // The store has refused to duplicate its part.
  std::uint64_t last_save = 0;
};

struct Part {
  PartName name;
  std::vector<PartMember> members{};  // In order of identity. Each copy has its own offsets.
  std::vector<std::shared_ptr<PartCopy>> copies{};
};

// The history of one of a rank's two sets of files.
struct FileSetHistory {
  std::unordered_map<std::uint64_t, TensorHistory> tensors{};  // By identity.
  std::vector<Part> parts{};
  std::uint64_t saves = 0;
};

enum class FileSet : std::uint8_t { unique, shared };

// The steps that decide which copies a save may reuse.
struct StepNeighbours {
  std::int64_t parent = -1;              // The step that it continues, if there is one.
  std::vector<std::int64_t> expiring{};  // Steps that its commit will delete.
  bool ignores_others = false;           // It may share its files with any step.

  static auto fields(auto& self) {
    return std::tie(self.parent, self.expiring, self.ignores_others);
  }
};

// Saves use it one at a time, and each uses a set of files from one thread at a time.
class ReuseHistory {
 public:
  explicit ReuseHistory(PendingWarnings& warnings);
  ReuseHistory(const ReuseHistory&) = delete;
  ReuseHistory& operator=(const ReuseHistory&) = delete;
  ~ReuseHistory() { close(); }

  // Starts to learn, in the background, this rank's parts of the step that the job has read, or
  // else of the newest. It does nothing after the first save, and may be called on any thread.
  void adopt(std::function<std::vector<StepInfo>()> list, std::optional<std::int64_t> step,
             int rank, int ranks);
  // Ends the work in the background.
  void close();

  // Waits for `adopt`, and returns the history of a set.
  FileSetHistory& of(FileSet set);
  PendingWarnings& warnings() noexcept { return warnings_; }
  // Returns the stream that hashes guarded tensors.
  [[nodiscard]] const Stream& hasher() const { return streams_.front(); }

  // A save calls these in this order, and the last two only if it has committed.
  void begin_save(std::int64_t step, Path folder, StepNeighbours neighbours);
  // Returns the copy that the save may reuse if the part has not changed, or null. That copy is in
  // place, is not due for a check, and is not in the step that will be the next newest. Several
  // threads may ask about different parts.
  std::shared_ptr<PartCopy> choose_copy(Part& part);
  // Records that the committed step has `copy` of the part.
  void add_holder(Part& part, const std::shared_ptr<PartCopy>& copy) const;
  // Starts to check the copies whose turn it is.
  void end_save();

  // Records that a failed save has used `copy`, since its step may be there all the same.
  void add_unconfirmed(const Part& part, PartCopy& copy) const;

 private:
  void read_parts(std::vector<StepInfo> listed, std::optional<std::int64_t> step, int rank,
                  int ranks);
  [[nodiscard]] bool survives(const PartCopy::Holder& holder) const;
  // Forgets the newest holders that are gone. Returns the order of the newest that survives.
  std::optional<std::int64_t> locate(PartCopy& copy);
  // Reads a copy, unless that was done at `since` or later. Returns false unless it is whole.
  bool check(PartCopy& copy, const PartCopy::Holder& holder, std::int64_t since);
  void check_in_background(const std::vector<std::shared_ptr<PartCopy>>& copies);
  [[nodiscard]] std::vector<std::shared_ptr<PartCopy>> all_copies() const;

  PendingWarnings& warnings_;
  std::vector<Stream> streams_;  // The hasher's and the checker's, until the close.
  std::array<FileSetHistory, 2> sets_;

  std::mutex mutex_;  // This guards the next two.
  bool may_adopt_ = true;
  Task adopted_;

  std::int64_t step_ = 0;
  Path folder_;  // Where the step is once it has been committed.
  StepNeighbours neighbours_;
  std::atomic<std::int64_t> order_ = 0;  // That of the latest commit.
  std::uint64_t check_credit_ = 0;       // The bytes that the checks may read.
  Task checked_;
  std::atomic<bool> is_closed_ = false;
};

}  // namespace headrace
