#include "checkpoint/tier/tier_listing.h"

#include <algorithm>
#include <map>
#include <set>
#include <utility>

#include "checkpoint/repository/lineage.h"

namespace headrace {
namespace {

// A step whose manifest is damaged comes before all others.
std::int64_t sequence_of_listed(const StepInfo& listed) {
  return listed.summary ? listed.summary->sequence : -1;
}

bool is_usable(const LocalStep& step) { return step.is_whole() && !step.damaged && !step.orphaned; }

// Retention never deletes the newest commit. So if that is missing after its copy, somebody has
// deleted it on purpose, or storage has lost it. If all steps are missing, so are those that the
// run's uncopied steps continue.
void mark_orphans(TierListing& listing, bool has_identity) {
  std::set<std::int64_t> emptied_runs;
  for (LocalStep& each : listing.local) {
    const bool is_missing = each.copied && each.sequence() > newest_sequence(listing.stored) &&
                            listing.stored_as(each.step()) == nullptr;
    if (is_missing && listing.stored.empty()) emptied_runs.insert(run_of(*each.summary));
    each.orphaned = !has_identity || is_missing || emptied_runs.contains(run_of(*each.summary));
  }
}

}  // namespace

bool LocalStep::is_whole() const { return std::ranges::count(has_file, 0) == 0; }

TierListing TierListing::of(std::vector<StepInfo> stored, const std::vector<NodeStep>& parts,
                            bool has_identity) {
  // Most parts have the same text as another, which is then parsed once.
  std::map<std::string_view, LocalStep> by_summary;
  for (const NodeStep& part : parts) {
    if (part.summary.empty()) continue;
    LocalStep& step = by_summary[part.summary];
    if (!step.summary)
      step = {std::make_shared<StepMetadata>(parse_summary(part.summary)), part.folder};
    step.has_file.resize(std::max(step.has_file.size(), part.has_file.size()));
    for (std::size_t i = 0; i < part.has_file.size(); ++i) step.has_file[i] |= part.has_file[i];
    step.committed = step.committed || part.committed;
    step.copied = step.copied || part.copied;
    step.damaged = step.damaged || part.damaged;
    step.pinned = step.pinned || part.pinned;
  }
  TierListing listing{std::move(stored), {}};
  for (auto& [summary, step] : by_summary) listing.local.push_back(std::move(step));
  std::ranges::sort(listing.local, {}, &LocalStep::sequence);
  mark_orphans(listing, has_identity);
  return listing;
}

LocalStep* TierListing::find(std::int64_t sequence) {
  const auto found = std::ranges::find(local, sequence, &LocalStep::sequence);
  return found == local.end() ? nullptr : &*found;
}

const StepInfo* TierListing::stored_as(std::int64_t step) const {
  const auto found = std::ranges::find(stored, step, &StepInfo::step);
  return found == stored.end() ? nullptr : &*found;
}

bool TierListing::is_stored(const LocalStep& step) const {
  const StepInfo* same = stored_as(step.step());
  return same != nullptr && sequence_of_listed(*same) == step.sequence();
}

std::vector<StepInfo> TierListing::merged() const {
  std::vector<StepInfo> all = stored;
  for (const LocalStep& each : local) {
    if (!is_usable(each)) continue;
    if (const auto same = std::ranges::find(all, each.step(), &StepInfo::step); same != all.end()) {
      if (sequence_of_listed(*same) >= each.sequence()) continue;
      all.erase(same);
    }
    all.insert(std::ranges::upper_bound(all, each.sequence(), {}, sequence_of_listed), each.info());
  }
  return all;
}

std::vector<const LocalStep*> TierListing::awaiting(const RetentionPolicy& retention) const {
  const std::vector<StepInfo> all = merged();
  if (all.empty() || !all.back().summary) return {};
  RetentionPolicy skipping{retention.keep.value_or(Keep()), retention.overwrite};
  skipping.keep->last = 1;
  PendingWarnings repeated;  // The directory's own retention gives the same ones.
  const std::vector<std::int64_t> skipped =
      skipping.expired(all, *all.back().summary, std::nullopt, repeated);

  std::vector<const LocalStep*> steps;
  for (const LocalStep& each : local) {
    if (!is_usable(each)) continue;
    // A step never replaces one in a directory that has received a later commit.
    const bool awaits =
        stored_as(each.step()) != nullptr
            ? each.sequence() > newest_sequence(stored)
            : !each.copied && (each.pinned || std::ranges::count(skipped, each.step()) == 0);
    if (awaits) steps.push_back(&each);
  }
  return steps;
}

}  // namespace headrace
