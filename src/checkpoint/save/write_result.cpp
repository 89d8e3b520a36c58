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

// Where a part lies: in a file of all ranks' files, or wherever a thing has been written.
struct Place {
  std::int64_t thing = -1;
  std::int64_t file = -1;
  std::uint64_t offset = 0;

  friend auto operator<=>(const Place&, const Place&) = default;
};

class Places {
 public:
  // `first_file` is the number of the reporting rank's first file.
  Place note(const Report::Part& part, std::int64_t first_file) {
    const Place in_file{-1, first_file + part.file, part.offset};
    if (part.thing < 0) return in_file;
    if (part.file >= 0) written_[part.thing] = in_file;
    return {part.thing};
  }

  // Once all ranks have been noted.
  void locate(StoredPiece& piece, const Place& place) const {
    const Place& found = place.thing < 0 ? place : written_.at(place.thing);
    piece.file = static_cast<std::size_t>(found.file);
    piece.offset = found.offset;
  }

 private:
  std::unordered_map<std::int64_t, Place> written_;
};

// Items by their names, in the order in which those first come.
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

// The ranks that have each value, the commonest first. If all ranks have one, that gets no list.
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

// What the ranks have under one name.
class MergedTensor {
 public:
  explicit MergedTensor(std::string given) : name(std::move(given)) {}

  const std::string name;

  void add(int rank, Report::Held& held, std::span<const Place> places, const std::string& entry) {
    if (wholes_.empty() && changes_.empty()) {
      first_rank_ = rank;
      first_ = {{}, held.dtype, held.shape, held.sharded};
    }
    if (held.sharded || first_.sharded) check_form(rank, held, entry);
    for (const Report::Part& part : held.parts) check_tie(rank, part, entry);
    if (held.sharded) return add_shards(rank, held, places);
    wholes_[{held.dtype, std::move(held.shape),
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

  void check_form(int rank, const Report::Held& held, const std::string& entry) const {
    if (held.sharded == first_.sharded && held.dtype == first_.dtype && held.shape == first_.shape)
      return;
    const auto words = [](const Report::Held& form, int on) {
      return text(form.sharded ? "a sharded " : "a plain ", describe(form.dtype, form.shape),
                  " on rank ", on);
    };
    throw RankError(text("the ranks disagree: '", name, "' in entry '", entry, "' is ",
                         words(first_, first_rank_), ", but ", words(held, rank)),
                    {rank});
  }

  // Tensors that shared only some of their pieces would be read as damage.
  void check_tie(int rank, const Report::Part& part, const std::string& entry) {
    if (!first_tie_) first_tie_ = {part.tied_to, rank};
    if (part.tied_to == first_tie_->first) return;
    const auto words = [](const std::string& other, int on) {
      return text(other.empty() ? "nothing" : text("'", other, "'"), " on rank ", on);
    };
    fail(Kind::invalid, "a shard of '", name, "' in entry '", entry, "' is tied to ",
         words(first_tie_->first, first_tie_->second), ", but another to ",
         words(part.tied_to, rank), "; tie all of them, or none");
  }

  void add_shards(int rank, Report::Held& held, std::span<const Place> places) {
    Changes changes;
    for (std::size_t i = 0; i < places.size(); ++i) {
      Report::Part& part = held.parts[i];
      // A box that is no thing has no other holder.
      const std::size_t index =
          part.thing < 0
              ? pieces_.size()
              : by_box_.try_emplace({part.origin, part.shape}, pieces_.size()).first->second;
      if (index == pieces_.size()) {
        pieces_.push_back({0, 0, std::move(part.origin), std::move(part.shape)});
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
  Report::Held first_;
  std::optional<std::pair<std::string, int>> first_tie_;  // and its rank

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

std::vector<Report::Entry> describe_entries(const Layout& layout,
                                            std::span<const Report::Part> places) {
  std::vector<Report::Entry> entries;
  for (const auto& named : layout.entries()) {
    Report::Entry& entry = entries.emplace_back(named.entry, named.tree);
    std::unordered_map<std::size_t, std::string_view> first_names;  // of shards
    for (const auto& [name, index, portion] : named.tensors) {
      const Tensor& tensor = layout.stored()[index].tensor;
      if (entry.tensors.empty() || entry.tensors.back().name != name) {
        entry.tensors.push_back(
            {name, tensor.dtype, portion ? portion->whole : tensor.shape, portion.has_value()});
      }
      if (tensor.bytes() == 0) continue;
      Report::Part& part = entry.tensors.back().parts.emplace_back(places[index]);
      part.origin = portion ? portion->origin : Dims(tensor.shape.size());
      part.shape = tensor.shape;
      if (!portion || portion->whole == tensor.shape) continue;
      if (const auto [first, is_new] = first_names.try_emplace(index, name); !is_new) {
        part.tied_to = first->second;
      }
    }
  }
  return entries;
}

Manifest merge(int ranks, const std::function<Report(int rank)>& report_of) {
  Manifest manifest;
  manifest.summary.ranks = ranks;
  Places places;
  ByName<MergedEntry> entries;
  std::vector<Place> noted;
  for (int rank = 0; rank < ranks; ++rank) {
    Report report = report_of(rank);
    for (const auto& [name, value] : report.metrics) manifest.summary.metrics.emplace(name, value);
    if (manifest.summary.nan.empty()) manifest.summary.nan = std::move(report.nan);
    for (Report::Entry& reported : report.entries) {
      MergedEntry& entry = entries[reported.name];
      if (!reported.tree.empty()) entry.trees[std::move(reported.tree)].push_back(rank);
      for (Report::Held& held : reported.tensors) {
        noted.clear();
        for (const Report::Part& part : held.parts)
          noted.push_back(places.note(part, std::ssize(manifest.files)));
        entry.tensors[held.name].add(rank, held, noted, entry.name);
      }
    }
    std::ranges::move(report.files, std::back_inserter(manifest.files));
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
