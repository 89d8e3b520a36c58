#include "checkpoint/restore/restore_plan.h"

#include <map>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "core/fail.h"

namespace headrace {
namespace {

void match_tensors(const Entry& entry, const Checkpoint::StoredEntry& stored, RestorePlan& plan) {
  std::map<std::string_view, const Checkpoint::StoredTensor*> unmatched;
  for (const auto& tensor : stored.tensors) unmatched.emplace(tensor.name, &tensor);
  const auto by_name = unmatched;
  for (const NamedTensor& wanted : entry.tensors) {
    std::string path = entry.name + "." + wanted.name;
    unmatched.erase(wanted.name);
    if (const auto saved = by_name.find(wanted.name); saved != by_name.end()) {
      plan.targets.push_back({saved->second->id, wanted.tensor, std::move(path), wanted.portion});
    } else {
      plan.mismatches.push_back(path + " is not in the checkpoint");
    }
  }
  for (const auto& [name, tensor] : unmatched) {
    plan.mismatches.push_back(text(entry.name, ".", name, " is not in the state"));
  }
}

}  // namespace

RestorePlan plan_restore(Checkpoint& checkpoint, State& state, const RestoreOptions& options,
                         int rank, int ranks) {
  const bool same_ranks = checkpoint.ranks() == ranks;
  RestorePlan plan;
  std::vector<std::pair<Entry*, std::string>> trees;
  for (Entry& entry : state) {
    auto stored =
        checkpoint.entry(entry.name, same_ranks ? rank : checkpoint.first_rank_with(entry.name));
    const bool needs_choice = stored && stored->per_rank && !same_ranks;
    const auto choice = options.per_rank.find(entry.name);
    if (!stored) {
      plan.mismatches.push_back(entry.name + " is not in the checkpoint");
    } else if (needs_choice && choice == options.per_rank.end()) {
      plan.mismatches.push_back(text(entry.name, " differed between the ", checkpoint.ranks(),
                                     " ranks that saved it; choose in per_rank"));
    } else if (!needs_choice || choice->second == PerRank::first) {
      match_tensors(entry, *stored, plan);
      trees.emplace_back(&entry, std::move(stored->tree));
    }
  }
  plan.finish = [trees = std::move(trees)] {
    for (const auto& [entry, tree] : trees) entry->tree = tree;
  };
  return plan;
}

}  // namespace headrace
