#pragma once

#include <cstdint>
#include <optional>
#include <string>

namespace headrace {

// Says which checkpoints stay after a commit. A checkpoint is kept if any rule names it, or if it
// is the newest whose parameters have no NaN. Only checkpoints of the job's own run are deleted.
struct Keep {
  enum class Mode : std::uint8_t { min, max };

  std::int64_t last = 1;                // Keeps this many of the newest commits.
  std::optional<std::int64_t> every{};  // Keeps the steps that are multiples of this.
  std::optional<std::string> best{};    // Keeps the step with the best value of this metric.
  Mode mode = Mode::min;
};

}  // namespace headrace
