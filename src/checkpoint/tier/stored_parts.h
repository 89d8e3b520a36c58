#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <vector>

#include "checkpoint/tier/file_copy.h"
#include "checkpoint/tier/tier_listing.h"

namespace headrace {

// Rank 0's record of the part files of incremental saves that the directory has. It chooses the
// files that a copy duplicates there and does not upload, by the rules of those saves: the two
// newest steps share no file, and a file is read and checked now and then.
class StoredParts {
 public:
  // Begins the copy of `step`. `stored` lists the directory.
  void begin(const LocalStep& step, std::vector<StepInfo> stored, RetentionPolicy retention);
  // Says how to make one file of that step, which is at `index` in its manifest.
  FileOrder order_for(std::size_t index, const FileRecord& file);

 private:
  struct StoredPart {
    FileRecord record;
    // Files with one origin descend from one upload, and so may share its damage.
    std::uint64_t origin = 0;
    // The number of the copy that last wrote or checked the bytes, or 0 if an earlier job did.
    std::uint64_t checked = 0;
  };

  const std::vector<StoredPart>& parts_of(const StepInfo& step);
  [[nodiscard]] const StepInfo* next_newest() const;
  bool is_in_next_newest(const StepInfo& holder, const StoredPart& part);

  std::map<std::int64_t, std::vector<StoredPart>> by_sequence_;
  std::uint64_t copies_ = 0;
  std::uint64_t origins_ = 0;

  // These describe the copy under way.
  StepInfo step_;
  std::vector<StepInfo> stored_;
  RetentionPolicy retention_;
  std::optional<const StepInfo*> next_newest_;
};

}  // namespace headrace
