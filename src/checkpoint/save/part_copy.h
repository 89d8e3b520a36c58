// A part is a set of tensors that an incremental save keeps in one file, which later steps reuse
// for as long as none of them changes. A copy is one write of that file. Each step that has it is a
// holder: on a disk they share its bytes, and in a store each was duplicated from an earlier one.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "checkpoint/format/manifest.h"
#include "checkpoint/save/content_hashes.h"
#include "storage/storage.h"

namespace headrace {

struct PartMember {
  std::uint64_t identity = 0;  // See `identity_of`.
  hr_hash hash{};
  std::uint64_t offset = 0;  // Within the data of one copy.
};

// Parts are numbered from 1. Number 0 is the file of the other tensors with that stem.
struct PartName {
  std::string stem;
  int number = 0;

  // Returns the name of a part that a file has, if it has one.
  static std::optional<PartName> of(std::string_view file);
  [[nodiscard]] std::string file() const;

  friend auto operator<=>(const PartName&, const PartName&) = default;
};

// Returns whether two files, of any steps, are the same copy of a part.
bool is_same_copy(const FileRecord& a, const FileRecord& b);

// Returns what a new copy adds to the `__metadata__` of its header.
std::string part_metadata(const std::vector<PartMember>& members);

class PartCopy {
 public:
  struct Holder {
    std::int64_t step = 0;
    std::int64_t order = 0;  // This is higher for a later commit.
    Path path;
    FileStatus status{};  // As it was when the file was last known to be whole.
  };

  // `record` has its checksums, and `members` are in order of identity.
  PartCopy(FileRecord record, std::vector<PartMember> members)
      : record_(std::move(record)), members_(std::move(members)) {}
  // Reads the header of a part in a committed step. Throws if it is damaged.
  static std::shared_ptr<PartCopy> read(const Folder& folder, const Manifest& manifest,
                                        FileRecord record);

  [[nodiscard]] const FileRecord& record() const noexcept { return record_; }
  [[nodiscard]] const std::vector<PartMember>& members() const noexcept { return members_; }

  // Reads all of the file from storage, and throws unless it matches its checksums. It returns
  // false if `is_cancelled` was set meanwhile.
  [[nodiscard]] bool check(const Path& path, const std::atomic<bool>& is_cancelled) const;
  // Writes a new copy with the bytes of the file at `from`, which it checks as it reads them.
  [[nodiscard]] std::shared_ptr<PartCopy> rewrite(const Path& from, const Path& to) const;

  // These belong to the save in flight.
  std::vector<Holder> holders;  // Oldest first.
  // A save that used this copy has failed, and its step may have been committed all the same.
  std::optional<Holder> unconfirmed;
  bool has_been_duplicated = false;

  // These are shared with the check in the background.
  std::mutex checking;
  std::atomic<std::int64_t> checked_at = 0;  // The `order` of the latest commit at that time.
  std::atomic<bool> is_unusable =
      false;  // It is damaged, or must not be reused for another reason.

 private:
  const FileRecord record_;
  const std::vector<PartMember> members_;
};

}  // namespace headrace
