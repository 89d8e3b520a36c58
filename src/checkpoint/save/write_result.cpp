#include "checkpoint/save/write_result.h"

#include <algorithm>
#include <deque>
#include <iterator>
#include <map>
#include <optional>
#include <string_view>
#include <unordered_map>
#include <utility>

#include "base/errors.h"

namespace headrace {
namespace {

// The location of a piece is either an offset in one of all the ranks' files, or the number of a
// unique value.
struct Place {
  std::int64_t value_id = -1;
  std::int64_t file = -1;
  std::uint64_t offset = 0;

  friend auto operator<=>(const Place&, const Place&) = default;
};

class Places {
 public:
  // `first_file` is the number of the reporting rank's first file.
  Place note(const PieceResult& piece, std::int64_t first_file) {
    const Place in_file{-1, first_file + piece.file, piece.offset};
    if (piece.value_id < 0) return in_file;
    if (piece.file >= 0) written_[piece.value_id] = in_file;
    return {piece.value_id};
  }

  // Sets the piece's file and offset. Call it after the results of all ranks have been noted.
  void locate(StoredPiece& piece, const Place& place) const {
    const Place& found = place.value_id < 0 ? place : written_.at(place.value_id);
    piece.file = static_cast<std::size_t>(found.file);
    piece.offset = found.offset;
  }

 private:
  std::unordered_map<std::int64_t, Place> written_;
};

// Finds items by name, and keeps them in the order in which the names first appear.
template <typename Item>
class ByName {
 public:
  Item& operator[](const std::string& name) {
    if (const auto found = by_name_.find(name); found != by_name_.end()) return *found->second;
    Item& item = all.emplace_back(name);
    by_name_.emplace(item.name, &item);
    return item;
  }

  std::deque<Item> all;

 private:
  std::unordered_map<std::string_view, Item*> by_name_;
};

// Returns each value with the ranks that have it, the commonest first. If every rank has a value,
// the commonest gets an empty list, which stands for all other ranks.
template <typename Value>
std::vector<std::pair<Value, Ranks>> variants(std::map<Value, Ranks>&& holders, int ranks) {
  std::vector<std::pair<Value, Ranks>> found;
  while (!holders.empty()) {
    auto node = holders.extract(holders.begin());
    ranks -= static_cast<int>(node.mapped().size());
    found.emplace_back(std::move(node.key()), std::move(node.mapped()));
  }
  std::ranges::sort(found, {}, [](const auto& each) {
    return std::pair(-std::ssize(each.second), each.second.front());
  });
  if (ranks == 0) found.front().second.clear();
  return found;
}

// Merges the tensors that the ranks have under one name.
class MergedTensor {
 public:
  explicit MergedTensor(std::string given) : name(std::move(given)) {}

  const std::string name;

  void add(int rank, TensorResult& tensor, std::span<const Place> places,
           const std::string& entry) {
    if (wholes_.empty() && changes_.empty()) {
      first_rank_ = rank;
      first_ = {{}, tensor.dtype, tensor.shape, tensor.sharded};
    }
    if (tensor.sharded || first_.sharded) check_form(rank, tensor, entry);
    for (const PieceResult& piece : tensor.pieces) check_tie(rank, piece, entry);
    if (tensor.sharded) return add_shards(rank, tensor, places);
    wholes_[{tensor.dtype, std::move(tensor.shape),
             places.empty() ? std::nullopt : std::optional(places.front())}]
        .push_back(rank);
  }

  void finish(int ranks, const Places& places, EntryRecord& entry) {
    if (first_.sharded) return finish_shards(ranks, places, entry);
    for (auto& [whole, holders] : variants(std::move(wholes_), ranks)) {
      const auto& [dtype, shape, place] = whole;
      TensorRecord& record = entry.tensors.emplace_back(name, dtype, shape);
      record.ranks = std::move(holders);
      if (place) places.locate(record.pieces.emplace_back(0, 0, Dims(shape.size()), shape), *place);
    }
  }

 private:
  // The boxes in which a rank's copy differs from that of their first holder.
  using Changes = std::vector<std::pair<std::size_t, Place>>;

  void check_form(int rank, const TensorResult& tensor, const std::string& entry) const {
    if (tensor.sharded == first_.sharded && tensor.dtype == first_.dtype &&
        tensor.shape == first_.shape)
      return;
    const auto words = [](const TensorResult& form, int on) {
      return text(form.sharded ? "a sharded " : "a plain ", describe(form.dtype, form.shape),
                  " on rank ", on);
    };
    throw RankError(text("the ranks disagree: '", name, "' in entry '", entry, "' is ",
                         words(first_, first_rank_), ", but ", words(tensor, rank)),
                    {rank});
  }

  // Tensors that shared only some of their pieces would be read as damage.
  void check_tie(int rank, const PieceResult& piece, const std::string& entry) {
    if (!first_tie_) first_tie_ = {piece.tied_to, rank};
    if (piece.tied_to == first_tie_->first) return;
    const auto words = [](const std::string& other, int on) {
      return text(other.empty() ? "nothing" : text("'", other, "'"), " on rank ", on);
    };
    fail(Kind::invalid, "a shard of '", name, "' in entry '", entry, "' is tied to ",
         words(first_tie_->first, first_tie_->second), ", but another to ",
         words(piece.tied_to, rank), "; tie all of them, or none");
  }

  void add_shards(int rank, TensorResult& tensor, std::span<const Place> places) {
    Changes changes;
    for (std::size_t i = 0; i < places.size(); ++i) {
      PieceResult& piece = tensor.pieces[i];
      // A box without the number of a unique value has no other holder.
      const std::size_t index =
          piece.value_id < 0
              ? pieces_.size()
              : by_box_.try_emplace({piece.origin, piece.shape}, pieces_.size()).first->second;
      if (index == pieces_.size()) {
        pieces_.push_back({0, 0, std::move(piece.origin), std::move(piece.shape)});
        places_.push_back(places[i]);
      } else if (places[i] != places_[index]) {
        changes.emplace_back(index, places[i]);
      }
    }
    changes_[std::move(changes)].push_back(rank);
  }

  void finish_shards(int ranks, const Places& places, EntryRecord& entry) {
    for (std::size_t i = 0; i < pieces_.size(); ++i) places.locate(pieces_[i], places_[i]);
    TensorRecord common{name, first_.dtype, first_.shape, std::move(pieces_)};
    if (!is_covered(common)) {
      fail(Kind::invalid, "the shards of '", name, "' in entry '", entry.name, "' do not make up ",
           describe(common.dtype, common.shape), ": some are missing, or overlap");
    }
    auto all = variants(std::move(changes_), ranks);
    const std::size_t first = entry.tensors.size();
    entry.tensors.resize(first + all.size() - 1, common);
    entry.tensors.push_back(std::move(common));
    for (std::size_t i = first; auto& [changes, holders] : all) {
      TensorRecord& record = entry.tensors[i++];
      record.ranks = std::move(holders);
      for (const auto& [index, place] : changes) places.locate(record.pieces[index], place);
    }
  }

  int first_rank_ = 0;
  TensorResult first_;
  // The first tie that was reported, and the rank that reported it.
  std::optional<std::pair<std::string, int>> first_tie_;

  std::map<std::tuple<DType, Dims, std::optional<Place>>, Ranks> wholes_;

  std::vector<StoredPiece> pieces_;
  std::vector<Place> places_;
  std::map<std::pair<Dims, Dims>, std::size_t> by_box_;
  std::map<Changes, Ranks> changes_;
};

struct MergedEntry {
  explicit MergedEntry(std::string given) : name(std::move(given)) {}

  std::string name;
  std::map<std::string, Ranks> trees;
  ByName<MergedTensor> tensors;
};

}  // namespace

std::vector<EntryResult> describe_entries(const SavePlan& plan,
                                          std::span<const PieceResult> places) {
  std::vector<EntryResult> entries;
  for (const auto& named : plan.entries()) {
    EntryResult& entry = entries.emplace_back(named.entry, named.tree);
    // The first name of each shard.
    std::unordered_map<std::size_t, std::string_view> first_names;
    for (const auto& [name, index, portion] : named.tensors) {
      const Tensor& tensor = plan.items()[index].tensor;
      if (entry.tensors.empty() || entry.tensors.back().name != name) {
        entry.tensors.push_back(
            {name, tensor.dtype, portion ? portion->whole : tensor.shape, portion.has_value()});
      }
      if (tensor.bytes() == 0) continue;
      PieceResult& piece = entry.tensors.back().pieces.emplace_back(places[index]);
      piece.origin = portion ? portion->origin : Dims(tensor.shape.size());
      piece.shape = tensor.shape;
      if (!portion || portion->whole == tensor.shape) continue;
      if (const auto [first, is_new] = first_names.try_emplace(index, name); !is_new) {
        piece.tied_to = first->second;
      }
    }
  }
  return entries;
}

Manifest merge(int ranks, const std::function<WriteResult(int rank)>& result_of) {
  Manifest manifest;
  manifest.summary.ranks = ranks;
  Places places;
  ByName<MergedEntry> entries;
  std::vector<Place> noted;
  for (int rank = 0; rank < ranks; ++rank) {
    WriteResult result = result_of(rank);
    for (const auto& [name, value] : result.metrics) manifest.summary.metrics.emplace(name, value);
    if (manifest.summary.nan.empty()) manifest.summary.nan = std::move(result.nan);
    for (EntryResult& reported : result.entries) {
      MergedEntry& entry = entries[reported.name];
      if (!reported.tree.empty()) entry.trees[std::move(reported.tree)].push_back(rank);
      for (TensorResult& tensor : reported.tensors) {
        noted.clear();
        for (const PieceResult& piece : tensor.pieces)
          noted.push_back(places.note(piece, std::ssize(manifest.files)));
        entry.tensors[tensor.name].add(rank, tensor, noted, entry.name);
      }
    }
    std::ranges::move(result.files, std::back_inserter(manifest.files));
  }

  for (MergedEntry& merged : entries.all) {
    EntryRecord& entry = manifest.entries.emplace_back(merged.name);
    for (auto& [tree, holders] : variants(std::move(merged.trees), ranks))
      entry.trees.push_back({std::move(tree), std::move(holders)});
    for (MergedTensor& tensor : merged.tensors.all) tensor.finish(ranks, places, entry);
  }
  return manifest;
}

}  // namespace headrace
