#include "comm/shm/shm_peers.h"

#include <algorithm>

#include "base/errors.h"

namespace headrace::shm {

Company::~Company() {
  segment_->seat(members_.rank).left = true;
  attempt([this] { ring_every_bell(); });  // sleepers wake soon in any case
}

void Company::ring_every_bell() const {
  segment_->control().bell.ring();
  for (int rank = 0; rank < members_.size(); ++rank) segment_->seat(rank).doorbell.ring();
}

void Company::give_verdict(const std::exception_ptr& cause) const {
  const RankError error = members_.report(cause);
  Verdict& verdict = segment_->control().verdict;
  if (auto none = Verdict::none;
      !verdict.state.compare_exchange_strong(none, Verdict::being_written))
    return;
  verdict.blamed = static_cast<std::uint32_t>(std::min(error.ranks().size(), verdict.ranks.size()));
  std::copy_n(error.ranks().begin(), verdict.blamed, verdict.ranks.begin());
  std::string_view(error.what()).copy(verdict.message.data(), verdict.message.size() - 1);
  verdict.state = Verdict::given;
  ring_every_bell();
}

void Company::throw_verdict() const {
  const Verdict& verdict = segment_->control().verdict;
  throw RankError(verdict.message.data(),
                  {verdict.ranks.begin(), verdict.ranks.begin() + verdict.blamed});
}

std::vector<int> Company::dead() const {
  std::vector<int> ranks;
  for (int rank = 0; rank < members_.size(); ++rank) {
    if (segment_->has_died(rank)) ranks.push_back(rank);
  }
  return ranks;
}

void Company::check_all() const {
  const std::vector<int> ranks = dead();
  check_verdict();
  if (!ranks.empty()) throw members_.blame(ranks, "died");
}

std::exception_ptr Company::trouble_with(const Awaited& awaited, bool is_collective,
                                         const Caller& caller) const {
  return attempt([&] {
    std::vector<int> died = is_collective ? dead() : std::vector<int>();
    std::vector<int> left;
    for (const int rank : awaited.ranks) {
      if (segment_->seat(rank).left) {
        left.push_back(rank);
      } else if (!is_collective && segment_->has_died(rank)) {
        died.push_back(rank);
      }
    }
    check_verdict();  // after those: a rank that goes because of a failure has told us of it
    if (awaited.still_arriving) return;
    if (awaited.any_will_do && died.size() + left.size() < awaited.ranks.size()) return;
    if (!died.empty()) throw members_.blame(died, "died before the end of " + caller.describe());
    if (!left.empty()) throw members_.blame(left, "left the group before " + caller.describe());
  });
}

}  // namespace headrace::shm
