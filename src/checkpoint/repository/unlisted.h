// What a directory holds that suggests a checkpoint, but that Catalog does not list as a step.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "storage/storage.h"

namespace headrace {

struct Unlisted {
  enum class Type : std::uint8_t {
    incomplete,  // A step's folder that was emptied or half copied, or a broken link.
    leftover,    // A step's folder with only the user's files, as retention may leave it.
    renamed,     // A checkpoint of ours under another name, or a directory of them.
    foreign,     // Another tool's checkpoint.
  };

  Type type;
  Path path;
  std::optional<std::int64_t> step;  // This comes from the manifest or the name.
  std::string problem;               // Says what was found, and what to do about it.

  // Returns whether a reader that takes `taken` passes over something that may be newer, or is
  // damaged.
  [[nodiscard]] bool is_skipped_for(std::int64_t taken) const noexcept {
    return type == Type::incomplete || step > taken;
  }
};

// Asks an object store at once for most of what a Catalog and `find_unlisted` will read.
void prefetch_directory(const Path& directory);

// Looks at each name in the directory, in order. Logs, configurations and hidden folders are not
// among the results.
std::vector<Unlisted> find_unlisted(const Path& directory);

// Returns whether a step's folder holds another tool's checkpoint.
bool is_foreign_step(const Path& folder);

}  // namespace headrace
