#include "checkpoint/restore/restore_plan.h"

#include <algorithm>
#include <array>
#include <string_view>
#include <tuple>
#include <unordered_map>

#include "base/errors.h"
#include "checkpoint/restore/foreign_source.h"

namespace headrace {
namespace {

// Pairs the entry's tensors with the stored ones by name. A name on one side only is a mismatch.
void match_tensors(const Entry& entry, const Checkpoint::StoredEntry& stored, RestorePlan& plan) {
  struct Saved {
    std::size_t id;
    bool is_matched = false;
  };
  std::unordered_map<std::string_view, Saved> by_name(stored.tensors.size());
  for (const auto& tensor : stored.tensors) by_name.emplace(tensor.name, Saved{tensor.id});
  for (const NamedTensor& wanted : entry.tensors) {
    std::string path = entry.name + "." + wanted.name;
    if (const auto saved = by_name.find(wanted.name); saved != by_name.end()) {
      saved->second.is_matched = true;
      plan.targets.push_back({saved->second.id, wanted.tensor, std::move(path), wanted.portion});
    } else {
      plan.mismatches.push_back(path + " is not in the checkpoint");
    }
  }
  std::vector<std::string_view> unmatched;
  for (const auto& [name, saved] : by_name) {
    if (!saved.is_matched) unmatched.push_back(name);
  }
  std::ranges::sort(unmatched);
  for (const std::string_view name : unmatched) {
    plan.mismatches.push_back(text(entry.name, ".", name, " is not in the state"));
  }
}

// Reads what two targets of one shape would take, a slab of rows at a time, and compares it.
bool would_get_equal_bytes(Checkpoint& checkpoint, const Checkpoint::Target& first,
                           const Checkpoint::Target& second) {
  const bool is_same_box = !first.portion == !second.portion &&
                           (!first.portion || first.portion->origin == second.portion->origin);
  if (is_same_box && have_equal_crcs(checkpoint.source(), first, second.id)) return true;
  constexpr std::size_t slab_bytes = 32 << 20;
  const Tensor& like = first.tensor;
  const std::int64_t rows = like.shape.empty() ? 1 : like.shape[0];
  const std::size_t row_bytes = like.bytes() / static_cast<std::size_t>(rows);
  const auto step = static_cast<std::int64_t>(std::max<std::size_t>(slab_bytes / row_bytes, 1));
  std::array<std::vector<char>, 2> slabs;
  for (std::int64_t row = 0; row < rows; row += step) {
    const std::int64_t count = std::min(step, rows - row);
    std::array parts{first, second};
    for (std::size_t i = 0; i < parts.size(); ++i) {
      Dims shape = like.shape;
      if (!parts[i].portion) parts[i].portion = Portion{shape, Dims(shape.size())};
      if (!shape.empty()) {
        shape[0] = count;
        parts[i].portion->origin[0] += row;
      }
      slabs[i].resize(static_cast<std::size_t>(count) * row_bytes);
      parts[i].tensor = Tensor::over(slabs[i].data(), like.dtype, std::move(shape));
    }
    checkpoint.read(parts);
    if (slabs[0] != slabs[1]) return false;
  }
  return true;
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

void check_targets(Checkpoint& checkpoint, RestorePlan& plan) {
  // The position of each target that has been kept, by its address.
  std::unordered_multimap<const void*, std::size_t> filled(plan.targets.size());
  std::size_t kept = 0;
  const auto is_dropped = [&](const Checkpoint::Target& target) {
    const auto& [id, tensor, path, portion, cast] = target;
    const auto refuse = [&](const auto&... why) {
      plan.mismatches.push_back(text(target.path, " ", why...));
      return true;
    };
    if (const auto misfit = checkpoint.misfit(target)) return refuse(*misfit);
    if (tensor.bytes() == 0) return true;
    const auto [begin, end] = filled.equal_range(tensor.data);
    const auto first = std::find_if(begin, end, [&](const auto& each) {
      const Tensor& a = plan.targets[each.second].tensor;
      const Tensor& b = target.tensor;
      return std::tie(a.dtype, a.shape, a.strides) == std::tie(b.dtype, b.shape, b.strides);
    });
    if (first == end) return false;
    const Checkpoint::Target& other = plan.targets[first->second];
    if (other.id == id || would_get_equal_bytes(checkpoint, other, target)) return true;
    return refuse("is tied to ", other.path, ", but was saved with other values");
  };
  for (Checkpoint::Target& target : plan.targets) {
    if (is_dropped(target)) continue;
    filled.emplace(target.tensor.data, kept);
    if (Checkpoint::Target& place = plan.targets[kept++]; &place != &target)
      place = std::move(target);
  }
  plan.targets.resize(kept);
}

}  // namespace headrace
