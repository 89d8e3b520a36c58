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
    incomplete,  // a step's folder that was emptied or half copied, or a link to nowhere
    leftover,    // a step's folder that has only the user's files, as retention may leave it
    renamed,     // a checkpoint of ours under another name, or a directory of them
    foreign,     // another tool's checkpoint
  };

  Type type;
  Path path;
  std::optional<std::int64_t> step;  // as its manifest or its name gives it
  std::string problem;               // says what it is, and what to do about it

  // Whether a reader that takes `taken` passes over something that may be newer, or is damaged.
  [[nodiscard]] bool is_skipped_for(std::int64_t taken) const noexcept {
    return type == Type::incomplete || step > taken;
  }
};

// Looks at each name in the directory, in order. Logs, configurations and hidden folders are not
// among the results.
std::vector<Unlisted> find_unlisted(const Path& directory);

// Whether a step's folder holds another tool's checkpoint.
bool is_foreign_step(const Path& folder);

}  // namespace headrace
