#pragma once

#include <set>

#include "checkpoint/repository/repository.h"
#include "checkpoint/restore/restore_tier.h"
#include "headrace/checkpointer.h"

namespace headrace {

// The checkpoint that a restore tries next. Rank 0 chooses it, and sends it to the other ranks.
struct Candidate {
  bool exists = false;  // false if there is nothing left to try
  std::int64_t step = 0;
  std::int64_t sequence = 0;
  std::string folder{};                 // the name of the step's folder
  std::string root{};                   // the path of the directory on rank 0
  std::vector<std::string> warnings{};  // to give if it is restored, or if it does not exist
  std::vector<std::string> damage{};    // a line for each damaged step that has been skipped

  static auto fields(auto& self) {
    return std::tie(self.exists, self.step, self.sequence, self.folder, self.root, self.warnings,
                    self.damage);
  }
};

// Chooses the checkpoints that one restore tries. That is the step or folder that the caller named,
// or else the newest commit that is neither damaged nor abandoned by a rollback.
class CandidateSelector {
 public:
  CandidateSelector(const Repository& repository, const RestoreOptions& options, bool overwrite)
      : repository_(repository),
        root_(repository.root()),
        options_(options),
        overwrite_(overwrite) {}

  // Lists the directory again, since a writer may be changing it, and gives the best candidate.
  // Throws if there is none although the directory shows that this is not a first run.
  // With a `tier`, it chooses from the listing of that instead.
  Candidate next(const RestoreTier* tier = nullptr);
  // Excludes a damaged step from later choices. Throws `damage` if the caller named the checkpoint.
  void skip(std::int64_t step, const Error& damage);
  // Returns what the job's history should record about the latest candidate.
  [[nodiscard]] const JobHistory::ReadCheckpoint& reading() const noexcept { return reading_; }

 private:
  [[nodiscard]] Candidate named_folder() const;
  [[nodiscard]] Candidate candidate(const StepMetadata& summary, const Path& folder,
                                    const std::vector<StepInfo>& listed) const;
  void add_default_warnings(Candidate& chosen, const StepMetadata& summary,
                            const std::vector<StepInfo>& listed) const;
  [[nodiscard]] std::vector<std::string> explain_absence(const std::vector<StepInfo>& listed) const;

  const Repository& repository_;
  const Path& root_;
  const RestoreOptions& options_;
  const bool overwrite_;

  std::set<std::int64_t> skipped_;
  std::vector<std::string> damage_;
  JobHistory::ReadCheckpoint reading_;
};

// Formats a message's list, with each item on an indented line of its own.
std::string bullets(const std::vector<std::string>& lines);
// Does the same for the first few items only, since a directory may have thousands of names.
std::string first_bullets(std::vector<std::string> lines);

}  // namespace headrace
