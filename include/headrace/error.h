// The exceptions that the library throws.
#pragma once

#include <cstdint>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

namespace headrace {

// Every call and task of the library reports failure with this type. The message names the file,
// entry or device.
class Error : public std::runtime_error {
 public:
  enum class Kind : std::uint8_t {
    invalid,   // An argument is bad, or the call is not allowed now. Nothing was written.
    mismatch,  // The state does not fit the checkpoint.
    damaged,   // The stored bytes differ from those that were written.
    storage,   // The file system reported an error; see system_code().
    device,    // A back end failed or is unavailable.
    memory,    // A budget or the memory itself ran out.
    torn,      // A tensor changed while it was being saved, so the save was dropped.
    ranks,     // Another rank is dead or late, or disagrees. The error is a RankError.
  };

  Error(Kind kind, const std::string& message, int system_code = 0)
      : std::runtime_error(message), kind_(kind), system_code_(system_code) {}

  [[nodiscard]] Kind kind() const noexcept { return kind_; }
  // Returns the errno that caused the failure, or 0.
  [[nodiscard]] int system_code() const noexcept { return system_code_; }

 private:
  Kind kind_;
  int system_code_;
};

class RankError : public Error {
 public:
  RankError(const std::string& message, std::vector<int> ranks)
      : Error(Kind::ranks, message), ranks_(std::move(ranks)) {}

  // Returns the ranks that caused the failure, numbered as in the whole job.
  [[nodiscard]] const std::vector<int>& ranks() const noexcept { return ranks_; }

 private:
  std::vector<int> ranks_;
};

}  // namespace headrace
