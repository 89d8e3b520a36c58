#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>

#include "sim/core/memory.h"

namespace headrace::sim {

// What a stream is given. Once captured it runs at every replay, so `run` owns its parameters.
struct Work {
  // A collective is a kernel that waits for other ranks.
  enum class Kind : std::uint8_t { kernel, collective, copy, download, upload, uncapturable };

  Kind kind = Kind::kernel;
  Regions claimed{};
  std::function<void()> run{};
  std::size_t bytes = 0;  // of a copy
};

}  // namespace headrace::sim
