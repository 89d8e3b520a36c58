#include "comm/common/failure_store.h"

#include <iterator>
#include <sstream>
#include <string>

#include "base/errors.h"

namespace headrace {

void FailureStore::report_progress(std::uint64_t collective) const noexcept {
  attempt([&] { store_.post(text("present/", members_.rank), text(collective)); });
}

std::vector<int> FailureStore::absent_ranks(std::uint64_t collective) const {
  std::vector<int> absent;
  const auto unreachable = attempt([&] {
    for (int rank = 0; rank < members_.size(); ++rank) {
      if (std::stoull(store_.read(text("present/", rank)).value_or("0")) < collective)
        absent.push_back(rank);
    }
  });
  return unreachable ? std::vector<int>() : absent;
}

// An abort record consists of the failed ranks, a colon, and the message.
void FailureStore::publish_abort(const std::exception_ptr& cause) const noexcept {
  if (has_forwarded_) return;
  attempt([&] {
    const RankError error = members_.error_for_peers(cause);
    std::string failed_ranks;
    for (const int rank : error.ranks()) failed_ranks += text(rank, " ");
    store_.post(text("verdict/", members_.rank), text(failed_ranks, ":", error.what()));
  });
}

void FailureStore::check_one_rank(int poll) const {
  if (members_.size() == 1) return;
  const int rank = (members_.rank + 1 + (poll % (members_.size() - 1))) % members_.size();
  std::optional<std::string> abort_record;
  attempt([&] { abort_record = store_.read(text("verdict/", rank)); });
  if (!abort_record) return;
  if (!has_forwarded_.exchange(true))
    attempt([&] { store_.post(text("verdict/", members_.rank), *abort_record); });
  std::istringstream failed_ranks(*abort_record);
  throw RankError(abort_record->substr(abort_record->find(':') + 1),
                  {std::istream_iterator<int>(failed_ranks), std::istream_iterator<int>()});
}

void FailureStore::check_all_ranks() const {
  for (int poll = 0; poll + 1 < members_.size(); ++poll) check_one_rank(poll);
}

}  // namespace headrace
