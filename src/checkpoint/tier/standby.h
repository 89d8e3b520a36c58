// A round of the copy needs every rank, but `wait`, `pin` and `close` are calls of one. So between
// rounds that leave a step uncopied, a thread of each rank polls the others for such calls.
#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <optional>

#include "checkpoint/coordinator/coordinator.h"

namespace headrace {

inline constexpr std::chrono::milliseconds standby_interval{100};

struct StandbyStatus {
  bool has_round = false;  // A save has queued the next round.
  bool wants_round = false;
  // When the rank began to close or exit. It stays for a few seconds, in case another still pins.
  std::optional<std::chrono::steady_clock::time_point> leaves_since{};
};

enum class StandbyEnd : std::uint8_t { round_queued, round_wanted, rank_lost };

// Compares the ranks' statuses until one calls for an end, which is then the same on all ranks.
// `await_status` should block until the status changes, or for `standby_interval`.
StandbyEnd poll_ranks(Coordinator& coordinator,
                      const std::function<StandbyStatus()>& await_status) noexcept;

}  // namespace headrace
