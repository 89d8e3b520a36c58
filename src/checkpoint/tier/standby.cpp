#include "checkpoint/tier/standby.h"

namespace headrace {
namespace {

constexpr std::chrono::seconds longest_stay{5};

}  // namespace

StandbyEnd poll_ranks(Coordinator& coordinator,
                      const std::function<StandbyStatus()>& await_status) noexcept try {
  const auto any = [&](bool yes) {
    return coordinator.check_all("the wait for more steps to copy", {}, yes);
  };
  for (;;) {
    const auto [has_round, wants_round, leaves_since] = await_status();
    if (!any(has_round || wants_round || leaves_since)) continue;
    if (any(has_round)) return StandbyEnd::round_queued;
    if (any(wants_round)) return StandbyEnd::round_wanted;
    if (any(leaves_since && std::chrono::steady_clock::now() - *leaves_since > longest_stay) ||
        !any(!leaves_since))
      return StandbyEnd::rank_lost;
  }
} catch (...) {
  // A rank has died. That is an error only for a later round, which meets it again.
  return StandbyEnd::rank_lost;
}

}  // namespace headrace
