#include "checkpoint/restore/metadata.h"

#include <algorithm>
#include <unordered_set>

#include "base/errors.h"

namespace headrace {

Metadata::Metadata(Manifest manifest, Fetch fetch)
    : manifest_(std::move(manifest)), fetch_(std::move(fetch)) {
  for (const EntryRecord& entry : manifest_.entries) entries_.emplace(entry.name, &entry);
}

std::vector<std::string> Metadata::entry_names() const {
  std::vector<std::string> names;
  names.reserve(manifest_.entries.size());
  for (const EntryRecord& entry : manifest_.entries) names.push_back(entry.name);
  return names;
}

int Metadata::first_rank_with(const std::string& name) const {
  const auto found = entries_.find(name);
  if (found == entries_.end()) return 0;
  int first = manifest_.summary.ranks;
  const auto note = [&](const auto& record) {
    if (record.ranks.empty()) first = 0;
    for (const RankRange& range : record.ranks) first = std::min(first, range.first);
  };
  std::ranges::for_each(found->second->trees, note);
  if (found->second->trees.empty()) std::ranges::for_each(found->second->tensors, note);
  return first == manifest_.summary.ranks ? 0 : first;
}

// A rank sees the records that list it. A record that lists no ranks belongs to every rank that has
// no record of its own under that name.
std::optional<Checkpoint::StoredEntry> Metadata::entry(const std::string& name, int rank,
                                                       bool compared) {
  const int ranks = manifest_.summary.ranks;
  if (rank < 0 || rank >= ranks) {
    fail(Kind::invalid, "step ", manifest_.summary.step, " has no rank ", rank,
         "; choose a rank below ", ranks, ", the number of ranks that saved it");
  }
  const auto found = entries_.find(name);
  if (found == entries_.end()) return std::nullopt;
  const EntryRecord& record = *found->second;
  const auto is_own = [&](const auto& each) { return position_in(each.ranks, rank).has_value(); };

  Checkpoint::StoredEntry entry;
  const TreeRecord* own_tree = nullptr;
  for (const TreeRecord& tree : record.trees) {
    if (is_own(tree) || (tree.ranks.empty() && own_tree == nullptr)) own_tree = &tree;
  }
  if (own_tree != nullptr) entry.tree = text_of(*own_tree, name);
  for (const TreeRecord& tree : record.trees) {
    if (compared && &tree != own_tree) entry.other_trees.push_back(text_of(tree, name));
  }

  std::unordered_set<std::string_view> own;
  std::unordered_set<std::string_view> varied;  // the names that have more than one value
  if (std::ranges::any_of(record.tensors, [](const auto& each) { return !each.ranks.empty(); })) {
    std::unordered_set<std::string_view> seen(record.tensors.size());
    for (const TensorRecord& each : record.tensors) {
      if (is_own(each)) own.insert(each.name);
      if (!seen.insert(each.name).second || each.file_step != 0) varied.insert(each.name);
    }
  }
  entry.per_rank = record.trees.size() > 1 || !varied.empty();
  entry.tensors.reserve(record.tensors.size());
  for (const TensorRecord& each : record.tensors) {
    const std::optional<int> position = position_in(each.ranks, rank);
    if (each.ranks.empty() ? own.contains(each.name) : !position) continue;
    entry.tensors.push_back({each.name, each.dtype, each.shape, id_of(each, position.value_or(0)),
                             varied.contains(each.name)});
  }
  const bool has_anything = !record.trees.empty() || !record.tensors.empty();
  if (has_anything && own_tree == nullptr && entry.tensors.empty()) return std::nullopt;
  return entry;
}

const TensorRecord& Metadata::tensor(std::size_t id) const {
  if (id >= by_id_.size())
    fail(Kind::invalid, "there is no tensor with id ", id, "; take ids from Checkpoint::entry");
  return *by_id_[id];
}

std::string Metadata::text_of(const TreeRecord& tree, const std::string& entry) const {
  if (!tree.json_at) return tree.json;
  std::string json = fetch_(*tree.json_at);
  check_tree(json, entry, Kind::damaged);
  return json;
}

// Tied tensors get the same id. An empty tensor has no pieces, and is never tied.
std::size_t Metadata::id_of(const TensorRecord& record, int position) {
  const TensorRecord* tensor = &record;
  if (record.file_step != 0) {
    TensorRecord& made = of_one_rank_.emplace_back(record);
    made.pieces.front().file += static_cast<std::size_t>(position) * record.file_step;
    tensor = &made;
  }
  if (!tensor->pieces.empty()) {
    const StoredPiece& piece = tensor->pieces.front();
    const std::uint64_t hash = (std::uint64_t{piece.file} << 40) + piece.offset;
    for (auto [each, end] = ids_.equal_range(hash); each != end; ++each) {
      const TensorRecord& other = *by_id_[each->second];
      if (std::tie(other.pieces, other.dtype, other.shape) ==
          std::tie(tensor->pieces, tensor->dtype, tensor->shape)) {
        return each->second;
      }
    }
    ids_.emplace(hash, by_id_.size());
  }
  by_id_.push_back(tensor);
  return by_id_.size() - 1;
}

}  // namespace headrace
