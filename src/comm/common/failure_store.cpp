#include "comm/common/failure_store.h"

#include <iterator>
#include <sstream>
#include <string>

#include "base/errors.h"

namespace headrace {

void Roll::report_presence(std::uint64_t collective) const noexcept {
  attempt([&] { board_.post(text("present/", members_.rank), text(collective)); });
}

std::vector<int> Roll::absentees(std::uint64_t collective) const {
  std::vector<int> absent;
  const auto unreachable = attempt([&] {
    for (int rank = 0; rank < members_.size(); ++rank) {
      if (std::stoull(board_.read(text("present/", rank)).value_or("0")) < collective)
        absent.push_back(rank);
    }
  });
  return unreachable ? std::vector<int>() : absent;
}

// A verdict is the ranks that it blames, a colon, and the message.
void Roll::give_verdict(const std::exception_ptr& cause) const noexcept {
  if (has_passed_on_) return;
  attempt([&] {
    const RankError error = members_.report(cause);
    std::string blamed;
    for (const int rank : error.ranks()) blamed += text(rank, " ");
    board_.post(text("verdict/", members_.rank), text(blamed, ":", error.what()));
  });
}

void Roll::listen(int turn) const {
  if (members_.size() == 1) return;
  const int rank = (members_.rank + 1 + (turn % (members_.size() - 1))) % members_.size();
  std::optional<std::string> verdict;
  attempt([&] { verdict = board_.read(text("verdict/", rank)); });
  if (!verdict) return;
  if (!has_passed_on_.exchange(true))
    attempt([&] { board_.post(text("verdict/", members_.rank), *verdict); });
  std::istringstream blamed(*verdict);
  throw RankError(verdict->substr(verdict->find(':') + 1),
                  {std::istream_iterator<int>(blamed), std::istream_iterator<int>()});
}

void Roll::listen_to_all() const {
  for (int turn = 0; turn + 1 < members_.size(); ++turn) listen(turn);
}

}  // namespace headrace
