// A checkpoint seen by its files, whatever its folder is called. Unlike Checkpoint, it goes on past
// damage to anything but the manifest.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "checkpoint/manifest.h"
#include "checkpoint/restore/checksummed_file.h"
#include "storage/storage.h"

namespace headrace {

// What is wrong with one file.
struct Fault {
  std::string file;
  bool is_damage = false;  // or else it could not be read, as without permission
  std::vector<std::string> problems{};
  // By entry and name, those with bytes in a chunk that failed.
  std::vector<std::pair<std::string, std::string>> tensors{};
};

class Inspection {
 public:
  explicit Inspection(const Path& folder);
  Inspection(const Inspection&) = delete;
  Inspection& operator=(const Inspection&) = delete;

  [[nodiscard]] const Manifest& manifest() const noexcept { return manifest_; }

  // Reads every file from the disk, past the page cache. `advance` hears of the bytes done, on this
  // thread, and may throw.
  std::vector<Fault> verify(const std::function<void(std::uint64_t)>& advance);

  // Hands over a file's data, a checked chunk at a time.
  void read(std::size_t file, const std::function<void(std::string_view)>& take);

 private:
  StoredFile open(std::size_t file);

  std::unique_ptr<Folder> folder_;
  Manifest manifest_;
  std::vector<std::optional<StoredFile>> held_;
};

}  // namespace headrace
