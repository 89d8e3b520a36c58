#include "checkpoint/restore/restore_plan.h"

#include <map>
#include <string_view>
#include <tuple>

#include "base/errors.h"

namespace headrace {
namespace {

// Pairs the entry's tensors with the stored ones by name. A name on one side only is a mismatch.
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

EntryMatch match_entry(Checkpoint& checkpoint, const EntryRequest& request, int rank, int ranks) {
  const auto& [name, key, per_rank, dependence] = request;
  const int saved = checkpoint.ranks();
  auto stored = saved == ranks ? checkpoint.entry(name, rank)
                               : checkpoint.entry(name, checkpoint.first_rank_with(name),
                                                  dependence != nullptr);
  if (!stored) return {.mismatch = "is not in the checkpoint"};
  if (saved == ranks) return {std::move(stored)};

  const auto [differs, is_partitioned] =
      dependence ? dependence(*stored) : RankDependence{stored->per_rank};
  if (differs && per_rank == PerRank::skip) return {};
  if (is_partitioned) {
    return {.mismatch = text("was partitioned among ", saved, " ranks, and there are ", ranks,
                             " now; resume on ", saved, ", or leave it out with per_rank={", key,
                             R"(: "skip"})")};
  }
  if (differs && !per_rank) {
    return {.mismatch =
                text("differed between the ", saved, " ranks that saved it, and there are ", ranks,
                     R"( now; pass per_rank="first" or "skip", or a dict of those by entry)")};
  }
  return {std::move(stored)};
}

RestorePlan plan_restore(Checkpoint& checkpoint, State& state, const RestoreOptions& options,
                         int rank, int ranks) {
  RestorePlan plan;
  std::vector<std::pair<Entry*, std::string>> trees;
  for (Entry& entry : state) {
    EntryRequest request{entry.name};
    if (options.per_rank.contains(entry.name)) request.per_rank = options.per_rank.at(entry.name);
    auto [stored, mismatch] = match_entry(checkpoint, request, rank, ranks);
    if (!mismatch.empty()) plan.mismatches.push_back(text(entry.name, " ", mismatch));
    if (!stored) continue;
    match_tensors(entry, *stored, plan);
    trees.emplace_back(&entry, std::move(stored->tree));
  }
  for (Checkpoint::Target& target : plan.targets) target.cast = options.cast;
  plan.finish = [trees = std::move(trees)] {
    for (const auto& [entry, tree] : trees) entry->tree = tree;
  };
  return plan;
}

void check_targets(const Checkpoint& checkpoint, RestorePlan& plan) {
  using View = std::tuple<const void*, DType, Dims, Dims>;
  std::map<View, std::pair<std::size_t, std::string>> filled;
  std::erase_if(plan.targets, [&](const Checkpoint::Target& target) {
    const auto& [id, tensor, path, portion, cast] = target;
    const auto refuse = [&](const auto&... why) {
      plan.mismatches.push_back(text(target.path, " ", why...));
      return true;
    };
    if (const auto misfit = checkpoint.misfit(target)) return refuse(*misfit);
    if (tensor.bytes() == 0) return true;
    const auto [first, is_new] =
        filled.try_emplace({tensor.data, tensor.dtype, tensor.shape, tensor.strides}, id, path);
    if (is_new) return false;
    if (first->second.first == id) return true;
    return refuse("is tied to ", first->second.second, ", but was not when it was saved");
  });
}

}  // namespace headrace
