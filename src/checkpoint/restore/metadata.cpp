#include "checkpoint/restore/metadata.h"

#include <algorithm>
#include <set>

#include "base/errors.h"

namespace headrace {

Metadata::Metadata(Manifest manifest) : manifest_(std::move(manifest)) {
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
    first = std::min(first, record.ranks.empty() ? 0 : std::ranges::min(record.ranks));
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
  const auto is_own = [&](const auto& each) { return std::ranges::count(each.ranks, rank) > 0; };

  Checkpoint::StoredEntry entry;
  const TreeRecord* own_tree = nullptr;
  for (const TreeRecord& tree : record.trees) {
    if (is_own(tree) || (tree.ranks.empty() && own_tree == nullptr)) own_tree = &tree;
  }
  if (own_tree != nullptr) entry.tree = own_tree->json;
  for (const TreeRecord& tree : record.trees) {
    if (compared && &tree != own_tree) entry.other_trees.push_back(tree.json);
  }

  std::set<std::string_view> own;
  std::set<std::string_view> seen;
  std::set<std::string_view> varied;  // the names that have more than one record
  for (const TensorRecord& each : record.tensors) {
    if (is_own(each)) own.insert(each.name);
    if (ranks > 1 && !seen.insert(each.name).second) varied.insert(each.name);
  }
  entry.per_rank = record.trees.size() > 1 || !varied.empty();
  for (const TensorRecord& each : record.tensors) {
    if (each.ranks.empty() ? !own.contains(each.name) : is_own(each)) {
      entry.tensors.push_back(
          {each.name, each.dtype, each.shape, id_of(each), varied.contains(each.name)});
    }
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

// Tied tensors get the same id. An empty tensor has no pieces, and is never tied.
std::size_t Metadata::id_of(const TensorRecord& tensor) {
  const std::size_t next = by_id_.size();
  const auto id = tensor.pieces.empty() ? next : ids_.try_emplace(&tensor, next).first->second;
  if (id == next) by_id_.push_back(&tensor);
  return id;
}

}  // namespace headrace
