#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "checkpoint/repository/repository.h"
#include "checkpoint/restore/restore_tier.h"
#include "checkpoint/tier/tier_listing.h"
#include "headrace/checkpointer.h"

namespace headrace {

// One restore's view of the local tier. It changes nothing on disk, and needs no lock. A step is
// whole if the nodes have all its files between them, or if the directory has it. Each file is
// then read on a node that has it, and from the directory if none does.
class TierReader final : public RestoreTier {
 public:
  TierReader(const Repository& directory, const CheckpointerOptions& options,
             const RestoreOptions& restore)
      : directory_(directory), options_(options), restore_(restore) {}

  void survey(Coordinator& coordinator) override;
  [[nodiscard]] const Listing& listing() const override { return listing_; }
  Opener locate(std::int64_t sequence, Coordinator& coordinator) override;
  void reject(std::int64_t sequence, const Error& damage) override;

  // What the latest survey has found, on every rank.
  struct Findings {
    bool has_backlog = false;          // A killed job has left steps that have to be copied.
    std::vector<std::int64_t> lost{};  // The sequences of the incomplete and damaged local steps.
    // The whole steps that only the nodes have. A new node cannot know of them otherwise.
    std::vector<NodeStep> uncopied{};

    static auto fields(auto& self) { return std::tie(self.has_backlog, self.lost, self.uncopied); }
  };
  [[nodiscard]] const Findings& findings() const noexcept { return findings_; }
  // Returns the damage of each rejected step, by its sequence.
  [[nodiscard]] const std::map<std::int64_t, std::string>& rejected() const { return rejected_; }

 private:
  // Only rank 0 calls these.
  Findings join(const std::vector<std::string>& reports);
  void list_whole_steps();
  [[nodiscard]] std::vector<std::string> explain_skipped(const std::vector<NodeStep>& parts) const;
  [[nodiscard]] std::string why_unusable(const LocalStep& step) const;

  const Repository& directory_;
  const CheckpointerOptions& options_;
  const RestoreOptions& restore_;

  DirectoryKey key_;
  std::vector<NodeStep> on_node_;
  std::map<std::int64_t, std::string> rejected_;
  Findings findings_;
  // Only rank 0 has these two.
  TierListing both_;
  Listing listing_;
};

// Returns the directory's steps, and after them the later ones of this node, as corrected by what a
// restore has `found`. It needs no other rank.
std::vector<StepInfo> list_with_node(const Repository& directory, const Path& local,
                                     const TierReader::Findings& found);

}  // namespace headrace
