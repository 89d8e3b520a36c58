#pragma once

#include <exception>
#include <span>
#include <string>
#include <vector>

#include "headrace/error.h"

namespace headrace {

// Who is in a group. Arguments are ranks of the group; words and errors have those of the job.
struct Members {
  int rank = 0;
  std::vector<int> job_ranks;

  [[nodiscard]] int size() const noexcept { return static_cast<int>(job_ranks.size()); }
  // "rank 3", or "ranks 1, 2 and 5".
  [[nodiscard]] std::string name(std::span<const int> ranks) const;
  [[nodiscard]] std::string name(int one) const { return name({&one, 1}); }
  // An error whose message is their name and then `charge`.
  [[nodiscard]] RankError rank_error(std::span<const int> ranks, const std::string& what) const;
  // This rank's failure, as the others are to hear of it.
  [[nodiscard]] RankError error_for_peers(const std::exception_ptr& cause) const;
  [[nodiscard]] std::vector<int> in_job(std::span<const int> ranks) const;
};

// Every rank has found that they made different calls, and nothing was written.
class CallMismatch : public RankError {
 public:
  using RankError::RankError;
  // `calls` has each rank's, in words.
  static CallMismatch among(const Members& members, std::span<const std::string> calls);
};

// The time of a wait is up.
class CollectiveTimeout : public RankError {
 public:
  explicit CollectiveTimeout(const RankError& error) : RankError(error) {}
};

}  // namespace headrace
