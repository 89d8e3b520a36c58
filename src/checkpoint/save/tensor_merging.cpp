// Takes one tensor at a time, and looks once at each group of ranks that have reported the same
// pieces.
#include <deque>
#include <map>
#include <optional>

#include "base/errors.h"
#include "checkpoint/format/tiles.h"
#include "checkpoint/save/report_merging.h"

namespace headrace::merging {
namespace {

// One tensor of one schema.
struct ReportedTensor {
  std::string_view name;
  std::string_view form;  // Equal forms have equal bytes.
  const Schema* schema;
  std::size_t schema_start;  // The index of its schema's first tensor, among those of all schemas.
  std::size_t position;      // Its position in the part that has its pieces.
  std::size_t next = 0;      // The index of the next one with the same name, or 0.
  bool is_first = true;
};

struct TensorForm {
  explicit TensorForm(std::string_view in)
      : dtype(static_cast<DType>(wire::take_number(in))),
        sharded(wire::take_number(in) != 0),
        shape(wire::take_number(in)) {
    for (std::int64_t& extent : shape) extent = static_cast<std::int64_t>(wire::take_number(in));
  }

  DType dtype;
  bool sharded;
  Dims shape;
};

// Extends `series` to the one rank of `next`, if that continues its ranks and its files.
bool extend(TensorRecord& series, const TensorRecord& next) {
  const auto is_simple = [](const TensorRecord& each) {
    return each.ranks.size() == 1 && each.pieces.size() == 1;
  };
  if (!is_simple(series) || !is_simple(next) || next.ranks.front().count != 1 ||
      series.name != next.name || series.dtype != next.dtype || series.shape != next.shape) {
    return false;
  }
  RankRange& range = series.ranks.front();
  const StoredPiece& first = series.pieces.front();
  const StoredPiece& piece = next.pieces.front();
  const int rank_distance = next.ranks.front().first - range.first;
  if (piece.offset != first.offset || piece.file <= first.file || rank_distance <= 0) return false;
  if (range.count == 1) {
    range.step = rank_distance;
    series.file_step = piece.file - first.file;
  }
  if (rank_distance != range.count * range.step ||
      piece.file - first.file != static_cast<std::size_t>(range.count) * series.file_step) {
    return false;
  }
  ++range.count;
  return true;
}

// Merges the tensors of one entry.
class TensorMerger {
 public:
  TensorMerger(const std::vector<Schema>& schemas, const Places& places, int ranks,
               EntryRecord& entry)
      : places_(places), ranks_(ranks), entry_(entry) {
    // For each name, the index of its latest tensor. One schema has no name twice.
    std::unordered_map<std::string_view, std::size_t> latest;
    for (const Schema& schema : schemas) {
      const std::size_t start = reported_.size();
      std::array<std::size_t, 2> positions{};
      for (std::string_view in = schema.tensors; !in.empty();) {
        const std::string_view name = wire::take_bytes(in);
        const std::string_view rest = in;
        wire::take_number(in);
        const std::size_t sharded = wire::take_number(in);
        for (std::uint64_t axes = wire::take_number(in); axes > 0; --axes) wire::take_number(in);
        const std::size_t index = reported_.size();
        reported_.push_back({name, rest.substr(0, rest.size() - in.size()), &schema, start,
                             positions.at(sharded)++});
        if (schemas.size() == 1) continue;
        if (const auto [found, is_new] = latest.try_emplace(name, index); !is_new) {
          reported_[std::exchange(found->second, index)].next = index;
          reported_.back().is_first = false;
        }
      }
    }
    entry_.tensors.reserve(schemas.size() == 1 ? reported_.size() : latest.size());
  }

  void run() {
    std::vector<const ReportedTensor*> same_name;
    for (const ReportedTensor& first : reported_) {
      if (!first.is_first) continue;
      same_name.assign({&first});
      while (same_name.back()->next != 0) same_name.push_back(&reported_[same_name.back()->next]);
      const TensorForm form(first.form);
      for (const ReportedTensor* other : same_name) check_form(first, form, *other);
      form.sharded ? merge_shards(same_name, form) : merge_wholes(same_name);
    }
  }

 private:
  using SameName = std::span<const ReportedTensor* const>;

  struct Shard {
    std::size_t box;  // The index in `coordinates_` of its origin, which its shape follows.
    Place place;
    const RankGroup* group;
    bool is_shared;
  };

  // The tiles in which a rank's copy differs from that of their first holder.
  using Changes = std::vector<std::pair<std::size_t, Place>>;

  void check_form(const ReportedTensor& first, const TensorForm& form,
                  const ReportedTensor& other) const {
    if (other.form == first.form || (!form.sharded && !TensorForm(other.form).sharded)) return;
    const auto words = [](const ReportedTensor& tensor) {
      const TensorForm its(tensor.form);
      return text(its.sharded ? "a sharded " : "a plain ", describe(its.dtype, its.shape),
                  " on rank ", tensor.schema->first_rank);
    };
    throw RankError(text("the ranks disagree: '", first.name, "' in entry '", entry_.name, "' is ",
                         words(first), ", but ", words(other)),
                    {other.schema->first_rank});
  }

  void merge_wholes(SameName tensors) {
    using Value = std::pair<std::string_view, std::optional<Place>>;
    const auto value_of = [this](const ReportedTensor& tensor, const RankGroup& group) {
      std::string_view in = group.pieces_of(tensor.position);
      return Value(tensor.form, in.empty()
                                    ? std::nullopt
                                    : std::optional(places_.take(in, group.first_rank).first));
    };
    const auto add_record = [&](const Value& value, Ranks ranks) {
      TensorForm form(value.first);
      TensorRecord record{std::string(tensors.front()->name), form.dtype, std::move(form.shape)};
      record.ranks = std::move(ranks);
      if (const auto& place = value.second)
        record.pieces.push_back(
            {place->first, place->second, Dims(record.shape.size()), record.shape});
      if (entry_.tensors.empty() || !extend(entry_.tensors.back(), record))
        entry_.tensors.push_back(std::move(record));
    };
    const RankGroup& first = tensors.front()->schema->wholes.all.front();
    if (std::ssize(first.ranks) == ranks_) return add_record(value_of(*tensors.front(), first), {});

    std::map<Value, Holders> values;
    auto last = values.end();
    for (const ReportedTensor* tensor : tensors) {
      for (const RankGroup& group : tensor->schema->wholes.all) {
        const Value value = value_of(*tensor, group);
        if (last == values.end() || last->first != value) last = values.try_emplace(value).first;
        last->second.push_back(&group);
      }
    }
    for_each_variant(values, ranks_, add_record);
  }

  void merge_shards(SameName tensors, const TensorForm& form) {
    const std::size_t axes = form.shape.size();
    const std::string_view name = tensors.front()->name;
    read_shards(tensors, axes);
    std::map<const RankGroup*, Changes> changes_of = choose_tiles(axes);
    std::map<Changes, Holders> variants;
    Holders& unchanged = variants[{}];
    for (const ReportedTensor* tensor : tensors) {
      for (const RankGroup& group : tensor->schema->shards.all) {
        const auto found = changes_of.find(&group);
        (found == changes_of.end() ? unchanged : variants[found->second]).push_back(&group);
      }
    }
    if (unchanged.empty()) variants.erase(Changes());

    for_each_variant(variants, ranks_, [&](const Changes& changes, Ranks ranks) {
      std::vector<TileView> copy;
      std::vector<TileView>& tiles = variants.size() == 1 ? tiles_ : copy = tiles_;
      for (const auto& [index, place] : changes)
        std::tie(tiles[index].file, tiles[index].offset) = place;
      entry_.tensors.push_back(
          {std::string(name), form.dtype, form.shape, join_tiles(tiles, axes), std::move(ranks)});
      if (is_covered(entry_.tensors.back())) return;
      fail(Kind::invalid, "the shards of '", name, "' in entry '", entry_.name, "' do not make up ",
           describe(form.dtype, form.shape), ": some are missing, or overlap");
    });
  }

  void read_shards(SameName tensors, std::size_t axes) {
    shards_.clear();
    coordinates_.clear();
    std::pair<std::string_view, int> first_tie;
    for (const ReportedTensor* tensor : tensors) {
      for (std::span ahead = tensor->schema->shards.all; !ahead.empty(); ahead = ahead.subspan(1)) {
        // Each rank's report is on pages of its own, and thousands of them do not stay in the
        // cache.
        if (constexpr std::size_t distance = 8; ahead.size() > 2 * distance) {
          __builtin_prefetch(ahead[2 * distance].bounds_at(tensor->position));
          __builtin_prefetch(ahead[distance].pieces_of(tensor->position).data());
        }
        const RankGroup& group = ahead.front();
        for (std::string_view in = group.pieces_of(tensor->position); !in.empty();) {
          const auto [place, is_shared] = places_.take(in, group.first_rank);
          const std::uint64_t tie = wire::take_number(in);
          const std::string_view tied_to =
              tie == 0 ? std::string_view() : reported_.at(tensor->schema_start + tie - 1).name;
          if (shards_.empty()) first_tie = {tied_to, group.first_rank};
          if (tied_to != first_tie.first)
            refuse_tie(tensor->name, first_tie, {tied_to, group.first_rank});
          shards_.push_back({coordinates_.size(), place, &group, is_shared});
          // Several ranks claim to be the only holder of this box, so the shards overlap.
          if (!is_shared && group.ranks.size() > 1) shards_.push_back(shards_.back());
          for (std::size_t i = 0; i < 2 * axes; ++i)
            coordinates_.push_back(static_cast<std::int64_t>(wire::take_number(in)));
        }
      }
    }
  }

  // Makes a tile of each box, as its first holder has it. Returns how the others' copies differ.
  std::map<const RankGroup*, Changes> choose_tiles(std::size_t axes) {
    const auto box_of = [&](const Shard& shard) {
      return std::span(coordinates_).subspan(shard.box, 2 * axes);
    };
    const auto is_before = [&](const Shard& a, const Shard& b) {
      const auto [in_a, in_b] = std::ranges::mismatch(box_of(a), box_of(b));
      return in_a != box_of(a).end() ? *in_a < *in_b : a.group->first_rank < b.group->first_rank;
    };
    const auto shared = std::ranges::partition(shards_, std::logical_not(), &Shard::is_shared);
    std::ranges::sort(shared, is_before);

    std::map<const RankGroup*, Changes> changes_of;
    tiles_.clear();
    for (const Shard* first = nullptr; const Shard& shard : shards_) {
      if (first == nullptr || !first->is_shared ||
          !std::ranges::equal(box_of(shard), box_of(*first))) {
        first = &shard;
        const std::int64_t* const origin = box_of(shard).data();
        tiles_.push_back({origin, origin + axes, shard.place.first, shard.place.second});
      } else if (shard.place != first->place) {
        changes_of[shard.group].emplace_back(tiles_.size() - 1, shard.place);
      }
    }
    return changes_of;
  }

  // Tensors that shared only some of their pieces would be read as damage.
  [[noreturn]] void refuse_tie(std::string_view name, std::pair<std::string_view, int> one,
                               std::pair<std::string_view, int> another) const {
    const auto words = [](std::pair<std::string_view, int> tie) {
      return text(tie.first.empty() ? "nothing" : text("'", tie.first, "'"), " on rank ",
                  tie.second);
    };
    fail(Kind::invalid, "a shard of '", name, "' in entry '", entry_.name, "' is tied to ",
         words(one), ", but another to ", words(another), "; tie all of them, or none");
  }

  const Places& places_;
  const int ranks_;
  EntryRecord& entry_;
  std::deque<ReportedTensor> reported_;

  // These describe the current tensor, and keep their memory for the next.
  std::vector<Shard> shards_;
  std::vector<std::int64_t> coordinates_;
  std::vector<TileView> tiles_;
};

}  // namespace

void merge_tensors(const std::vector<Schema>& schemas, const Places& places, int ranks,
                   EntryRecord& entry) {
  TensorMerger(schemas, places, ranks, entry).run();
}

}  // namespace headrace::merging
