#include "comm/shm/shm_peers.h"

#include <algorithm>

#include "base/errors.h"

namespace headrace::shm {

ShmPeers::~ShmPeers() {
  segment_->rank_state(members_.rank).left = true;
  attempt([this] { notify_all(); });  // If this fails, sleepers soon time out.
}

void ShmPeers::notify_all() const {
  segment_->control().collective_event.notify();
  for (int rank = 0; rank < members_.size(); ++rank)
    segment_->rank_state(rank).message_event.notify();
}

void ShmPeers::publish_abort(const std::exception_ptr& cause) const {
  const RankError error = members_.error_for_peers(cause);
  AbortRecord& abort_record = segment_->control().abort_record;
  if (auto none = AbortRecord::none;
      !abort_record.state.compare_exchange_strong(none, AbortRecord::being_written))
    return;
  abort_record.rank_count =
      static_cast<std::uint32_t>(std::min(error.ranks().size(), abort_record.ranks.size()));
  std::copy_n(error.ranks().begin(), abort_record.rank_count, abort_record.ranks.begin());
  std::string_view(error.what()).copy(abort_record.message.data(), abort_record.message.size() - 1);
  abort_record.state = AbortRecord::published;
  notify_all();
}

void ShmPeers::throw_abort() const {
  const AbortRecord& abort_record = segment_->control().abort_record;
  throw RankError(
      abort_record.message.data(),
      {abort_record.ranks.begin(), abort_record.ranks.begin() + abort_record.rank_count});
}

std::vector<int> ShmPeers::dead() const {
  std::vector<int> ranks;
  for (int rank = 0; rank < members_.size(); ++rank) {
    if (segment_->has_died(rank)) ranks.push_back(rank);
  }
  return ranks;
}

void ShmPeers::check_all() const {
  const std::vector<int> ranks = dead();
  throw_if_aborted();
  if (!ranks.empty()) throw members_.rank_error(ranks, "died");
}

std::exception_ptr ShmPeers::find_failure(const Awaited& awaited, bool is_collective,
                                          const CallContext& context) const {
  return attempt([&] {
    std::vector<int> died = is_collective ? dead() : std::vector<int>();
    std::vector<int> left;
    for (const int rank : awaited.ranks) {
      if (segment_->rank_state(rank).left) {
        left.push_back(rank);
      } else if (!is_collective && segment_->has_died(rank)) {
        died.push_back(rank);
      }
    }
    // The abort record is checked last, because a rank that exits after a failure has published it
    // by then.
    throw_if_aborted();
    if (awaited.still_arriving) return;
    if (awaited.any_will_do && died.size() + left.size() < awaited.ranks.size()) return;
    if (!died.empty())
      throw members_.rank_error(died, "died before the end of " + context.describe());
    if (!left.empty())
      throw members_.rank_error(left, "left the group before " + context.describe());
  });
}

}  // namespace headrace::shm
