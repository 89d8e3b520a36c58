#pragma once

#include <cstdint>
#include <optional>
#include <string>

namespace headrace {

// Which checkpoints stay after a commit. One that any rule names is kept, and so is the newest
// whose parameters have no NaN. Only those of the job's own run are deleted.
struct Keep {
  enum class Mode : std::uint8_t { min, max };

  std::int64_t last = 1;                // the most recent commits
  std::optional<std::int64_t> every{};  // steps that are multiples of this
  std::optional<std::string> best{};    // the one with the best value of this metric
  Mode mode = Mode::min;
};

}  // namespace headrace
