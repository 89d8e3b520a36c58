// This file names a group's ranks in messages, and declares the errors about them.
#pragma once

#include <exception>
#include <span>
#include <string>
#include <vector>

#include "headrace/error.h"

namespace headrace {

// Lists the ranks of a group. The methods take ranks of the group, and their messages use the ranks
// of the job.
struct Members {
  int rank = 0;
  std::vector<int> job_ranks;

  [[nodiscard]] int size() const noexcept { return static_cast<int>(job_ranks.size()); }
  // Returns text such as "rank 3" or "ranks 1, 2 and 5".
  [[nodiscard]] std::string name(std::span<const int> ranks) const;
  [[nodiscard]] std::string name(int one) const { return name({&one, 1}); }
  // Returns an error whose message names `ranks`, followed by `what`.
  [[nodiscard]] RankError rank_error(std::span<const int> ranks, const std::string& what) const;
  // Converts this rank's failure into the error that the other ranks will throw.
  [[nodiscard]] RankError error_for_peers(const std::exception_ptr& cause) const;
  [[nodiscard]] std::vector<int> in_job(std::span<const int> ranks) const;
};

// Every rank throws this when the ranks have made different calls. On the host, no output has been
// written.
class CallMismatch : public RankError {
 public:
  using RankError::RankError;
  // Builds the error from `calls`, which has a description of each rank's call.
  static CallMismatch among(const Members& members, std::span<const std::string> calls);
};

// This error means that a wait for other ranks has timed out.
class CollectiveTimeout : public RankError {
 public:
  explicit CollectiveTimeout(const RankError& error) : RankError(error) {}
};

}  // namespace headrace
