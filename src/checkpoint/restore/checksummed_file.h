#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <string_view>

#include "checkpoint/manifest.h"
#include "storage/storage.h"

namespace headrace {

// A checkpoint of up to this many files is opened whole, so that a writer's retention cannot take
// it away. Of a larger one, a rank opens only the files that it needs, and this many at a time.
inline constexpr std::size_t most_open_files = 64;

// A file of a committed checkpoint. Failures name it, and lost or changed bytes are Kind::damaged.
class StoredFile {
 public:
  // Only opens it, so that it can still be read after a writer has deleted it.
  StoredFile(const Folder& folder, const FileRecord& record);

  [[nodiscard]] const FileRecord& record() const noexcept { return record_; }

  // Checks its size and its header, the first time.
  void check_outline();

  [[nodiscard]] bool is_cached(std::uint64_t begin, std::uint64_t end) const noexcept;
  // These take whole chunks of the data, and are thread-safe.
  // For `direct`, the memory must be aligned and have room to round up.
  void read(std::uint64_t begin, std::uint64_t end, std::byte* to, bool direct) const;
  // Checks what was read; if there is a `copy`, in the same pass that fills it.
  void check(std::uint64_t begin, std::uint64_t end, const std::byte* data,
             std::byte* copy = nullptr) const;

  // Hands over all the data, a checked chunk at a time.
  void read_in_order(const std::function<void(std::string_view)>& take) const;

 private:
  const FileRecord& record_;
  Path path_;
  std::unique_ptr<RandomAccessFile> buffered_;
  std::unique_ptr<RandomAccessFile> direct_;
  bool outline_checked_ = false;
};

}  // namespace headrace
