#include "checkpoint/repository/retention.h"

#include <algorithm>
#include <cmath>
#include <ranges>
#include <set>
#include <string>

#include "base/errors.h"
#include "checkpoint/repository/lineage.h"

namespace headrace {
namespace {

using Checkpoints = std::vector<const StepInfo*>;  // In commit order.

bool is_known_damaged(const StepInfo& checkpoint, const StepMetadata& head) {
  return checkpoint.summary && std::ranges::count(head.damaged, checkpoint.summary->id()) > 0;
}

// Of equal values, the earlier stays best.
const StepInfo* best_of(const Checkpoints& checkpoints, const Keep& keep) {
  const StepInfo* best = nullptr;
  double lowest = 0;
  for (const StepInfo* each : checkpoints) {
    const auto metric = each->summary->metrics.find(*keep.best);
    if (metric == each->summary->metrics.end() || std::isnan(metric->second)) continue;
    const double value = keep.mode == Keep::Mode::min ? metric->second : -metric->second;
    if (best == nullptr || value < lowest) {
      best = each;
      lowest = value;
    }
  }
  return best;
}

// The newest `count`. An abandoned checkpoint is among them only if the others are too few.
Checkpoints most_recent(Checkpoints checkpoints, std::int64_t count) {
  std::ranges::stable_partition(checkpoints, &StepInfo::abandoned);
  checkpoints.erase(checkpoints.begin(),
                    checkpoints.end() - std::min(count, std::ssize(checkpoints)));
  return checkpoints;
}

template <typename Items>
std::string first_few(const Items& items) {
  constexpr std::size_t most = 10;
  std::string out;
  for (std::size_t count = 0; const auto& item : items) {
    if (count++ == most) return text(out, " and ", items.size() - most, " more");
    out += text(out.empty() ? "" : ", ", item);
  }
  return out;
}

// A misspelled metric would otherwise let the best checkpoint go. Returns whether any has it.
bool check_metric(const Checkpoints& checkpoints, const std::string& metric,
                  PendingWarnings& warnings) {
  std::set<std::string> carried;
  for (const StepInfo* each : checkpoints) {
    if (each->summary->metrics.contains(metric)) return true;
    for (const auto& [name, value] : each->summary->metrics) carried.insert(text("'", name, "'"));
  }
  warnings.add_once("best",
                    text("keep is to protect the best '", metric, "', but the saves in ",
                         checkpoints.back()->folder.parent_path().native(), " carry ",
                         carried.empty() ? "no metrics" : "only " + first_few(carried),
                         "; nothing is deleted until a save passes '", metric, "' in its metrics"));
  return false;
}

}  // namespace

void validate(const Keep& keep) {
  if (keep.last < 1) fail(Kind::invalid, "`last` must be at least 1, not ", keep.last);
  if (keep.every && *keep.every < 1)
    fail(Kind::invalid, "`every` must be at least 1, not ", *keep.every);
}

const StepInfo* last_good(const std::vector<StepInfo>& listed, const StepMetadata& head) {
  Heads heads;
  heads.add(head);
  const StepInfo* of_any_history = nullptr;
  for (const StepInfo& each : listed | std::views::reverse) {
    if (!each.summary || !each.summary->nan.empty() || is_known_damaged(each, head)) continue;
    if (run_of(*each.summary) == run_of(head) && !heads.abandons(*each.summary)) return &each;
    if (of_any_history == nullptr) of_any_history = &each;
  }
  return of_any_history;
}

std::vector<std::int64_t> RetentionPolicy::expired(const std::vector<StepInfo>& listed,
                                                   const StepMetadata& head,
                                                   std::optional<std::int64_t> protected_step,
                                                   PendingWarnings& warnings) const {
  Checkpoints superseded;
  Checkpoints whole;
  std::vector<std::int64_t> of_other_runs;
  for (const StepInfo& each : listed) {
    if (!each.summary && limits_all_folders) superseded.push_back(&each);
    if (!each.summary || each.summary->sequence > head.sequence) continue;
    if (!overwrite && run_of(*each.summary) != run_of(head)) {
      of_other_runs.push_back(each.step);
      continue;
    }
    superseded.push_back(&each);
    if (!is_known_damaged(each, head)) whole.push_back(&each);
  }
  if (!of_other_runs.empty()) {
    warnings.add_once(
        "other runs",
        text(
            "keep will not delete the steps of an earlier run in ",
            listed.back().folder.parent_path().native(), " (", first_few(of_other_runs),
            "), which this job does not continue; delete them with remove, or pass overwrite=True. "
            "If it "
            "was meant to continue them, restore through this checkpointer before its first save"));
  }
  // Nothing is deleted until there are more than `last` checkpoints, and unless `head` can be read.
  const bool head_is_listed = !whole.empty() && whole.back()->summary->id() == head.id();
  if (!head_is_listed || std::ssize(superseded) <= keep->last) return {};
  if (keep->best && !check_metric(whole, *keep->best, warnings)) return {};

  std::set<const StepInfo*> kept{whole.back(), last_good(listed, head)};
  if (keep->best) kept.insert(best_of(whole, *keep));
  for (const StepInfo* each : superseded) {
    if (each->step == protected_step) kept.insert(each);
  }
  kept.erase(nullptr);
  std::int64_t room = keep->last;
  if (limits_all_folders) {
    std::erase_if(whole, [&](const StepInfo* each) { return kept.contains(each); });
    room = std::max<std::int64_t>(room - std::ssize(kept), 0);
  }
  const Checkpoints recent = most_recent(whole, room);
  kept.insert(recent.begin(), recent.end());

  std::vector<std::int64_t> steps;
  for (const StepInfo* each : superseded) {
    const bool periodic = keep->every && each->step % *keep->every == 0;
    // What is still readable in a damaged checkpoint stays until `last` whole ones have followed.
    const bool is_salvage =
        is_known_damaged(*each, head) &&
        (std::ssize(recent) < room || (room > 0 && each > std::ranges::min(recent)));
    if (!periodic && !is_salvage && !kept.contains(each)) steps.push_back(each->step);
  }
  return steps;
}

}  // namespace headrace
