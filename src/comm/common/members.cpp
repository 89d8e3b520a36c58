#include "comm/common/members.h"

#include <algorithm>
#include <map>

#include "base/errors.h"

namespace headrace {
namespace {

constexpr std::size_t most_ranks_named = 16;
constexpr std::size_t most_calls_shown = 8;

}  // namespace

std::vector<int> Members::in_job(std::span<const int> ranks) const {
  std::vector<int> numbers;
  numbers.reserve(ranks.size());
  for (const int each : ranks) numbers.push_back(job_ranks[static_cast<std::size_t>(each)]);
  return numbers;
}

std::string Members::name(std::span<const int> ranks) const {
  if (ranks.empty()) return "another rank";
  const std::vector<int> numbers = in_job(ranks.first(std::min(ranks.size(), most_ranks_named)));
  std::string result = text(ranks.size() == 1 ? "rank " : "ranks ", numbers.front());
  for (std::size_t i = 1; i < numbers.size(); ++i) {
    result += text(i + 1 == ranks.size() ? " and " : ", ", numbers[i]);
  }
  if (ranks.size() > numbers.size())
    result += text(" and ", ranks.size() - numbers.size(), " more");
  return result;
}

RankError Members::rank_error(std::span<const int> ranks, const std::string& what) const {
  return {text(name(ranks), " ", what), in_job(ranks)};
}

RankError Members::error_for_peers(const std::exception_ptr& cause) const {
  try {
    std::rethrow_exception(cause);
  } catch (const RankError& error) {
    return {text(error.what(), ", as ", name(rank), " reports"), error.ranks()};
  } catch (const std::exception& error) {
    return rank_error({&rank, 1}, text("failed: ", error.what()));
  }
}

CallMismatch CallMismatch::among(const Members& members, std::span<const std::string> calls) {
  std::map<std::string_view, std::vector<int>> by_call;
  std::vector<std::string_view> in_order;
  std::vector<int> others;
  for (int rank = 0; const std::string& call : calls) {
    if (by_call[call].empty()) in_order.emplace_back(call);
    by_call[call].push_back(rank);
    if (call != calls[static_cast<std::size_t>(members.rank)]) others.push_back(rank);
    ++rank;
  }
  std::string message = "the ranks disagree";
  for (std::size_t i = 0; i < std::min(in_order.size(), most_calls_shown); ++i) {
    message +=
        text(i == 0 ? ": " : "; ", members.name(by_call[in_order[i]]), " called ", in_order[i]);
  }
  if (in_order.size() > most_calls_shown) message += "; and so on";
  return {message, members.in_job(others)};
}

}  // namespace headrace
