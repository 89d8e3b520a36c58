#include "checkpoint/save/report_merging.h"

namespace headrace {
namespace merging {
namespace {

struct ReportedEntry {
  std::string_view name;
  RankGroups trees{};
  std::vector<Schema> schemas{};
};

// Groups the ranks by what they have reported for each entry.
std::vector<ReportedEntry> entries_in(const DistinctParts& reports) {
  std::vector<ReportedEntry> entries;
  std::unordered_map<std::string_view, std::size_t> by_name;
  // For the number of each schema's part, the index of its entry, and its index there.
  std::unordered_map<std::size_t, std::pair<std::size_t, std::size_t>> by_schema;
  for (int rank = 0; rank < reports.ranks(); ++rank) {
    for (auto numbers = reports.numbers_of(rank).subspan(1); !numbers.empty();
         numbers = numbers.subspan(parts_per_entry)) {
      const auto [found, is_new] = by_schema.try_emplace(numbers[schema_part]);
      auto& [entry_index, schema_index] = found->second;
      if (is_new) {
        std::string_view in = reports[numbers[schema_part]];
        const std::string_view name = wire::take_bytes(in);
        entry_index = by_name.try_emplace(name, entries.size()).first->second;
        if (entry_index == entries.size()) entries.push_back({name});
        schema_index = entries[entry_index].schemas.size();
        entries[entry_index].schemas.push_back({in, rank});
      }
      ReportedEntry& entry = entries[entry_index];
      if (!reports[numbers[tree_part]].empty()) entry.trees.add(reports, numbers[tree_part], rank);
      entry.schemas[schema_index].wholes.add(reports, numbers[wholes_part], rank);
      entry.schemas[schema_index].shards.add(reports, numbers[shards_part], rank);
    }
  }
  return entries;
}

}  // namespace

Places::Places(std::vector<WriteResult> results, Manifest& manifest) {
  std::unordered_map<std::string, std::size_t> kinds;
  std::vector<std::tuple<std::size_t, std::size_t, FileRecord*>> order;
  for (WriteResult& result : results) {
    const std::string infix = "-rank" + std::to_string(first_of_rank_.size());
    first_of_rank_.push_back(order.size());
    for (FileRecord& file : result.files) {
      std::string kind = file.name;
      if (const auto at = kind.find(infix); at != std::string::npos) kind.erase(at, infix.size());
      order.emplace_back(kinds.try_emplace(kind, kinds.size()).first->second, order.size(), &file);
    }
  }
  std::ranges::sort(order);
  numbers_.resize(order.size());
  for (const auto& [kind, reported, file] : order) {
    numbers_[reported] = manifest.files.size();
    manifest.files.push_back(std::move(*file));
  }
  for (int rank = 0; const WriteResult& result : results) {
    for (const auto& [value_id, file, offset] : result.values) {
      const auto index = static_cast<std::size_t>(value_id);
      values_.resize(std::max(values_.size(), index + 1));
      values_[index] = {number_of(rank, file), offset};
    }
    ++rank;
  }
}

Ranks rank_ranges_of(const Holders& holders) {
  std::vector<int> ranks;
  for (const RankGroup* group : holders)
    ranks.insert(ranks.end(), group->ranks.begin(), group->ranks.end());
  if (!std::ranges::is_sorted(ranks)) std::ranges::sort(ranks);
  Ranks ranges;
  for (const int rank : ranks) {
    RankRange* const last = ranges.empty() ? nullptr : &ranges.back();
    if (last != nullptr && last->count == 1) last->step = rank - last->first;
    if (last != nullptr && rank - last->first == last->count * last->step) {
      ++last->count;
    } else {
      ranges.push_back({rank});
    }
  }
  return ranges;
}

}  // namespace merging

Manifest merge(const DistinctParts& reports) {
  using namespace merging;
  Manifest manifest;
  const int ranks = manifest.summary.ranks = reports.ranks();
  std::vector<WriteResult> results;
  results.reserve(static_cast<std::size_t>(ranks));
  for (int rank = 0; rank < ranks; ++rank) {
    const WriteResult& result =
        results.emplace_back(wire::decode<WriteResult>(reports[reports.numbers_of(rank).front()]));
    for (const auto& [name, value] : result.metrics) manifest.summary.metrics.emplace(name, value);
    if (manifest.summary.nan.empty()) manifest.summary.nan = result.nan;
  }
  const Places places(std::move(results), manifest);

  for (const ReportedEntry& reported : entries_in(reports)) {
    EntryRecord& entry = manifest.entries.emplace_back(std::string(reported.name));
    std::vector<std::pair<std::string_view, Holders>> trees;
    trees.reserve(reported.trees.all.size());
    for (const RankGroup& group : reported.trees.all)
      trees.emplace_back(group.part, Holders{&group});
    for_each_variant(trees, ranks, [&](std::string_view tree, Ranks holders) {
      entry.trees.push_back({std::string(tree), std::move(holders)});
    });
    merge_tensors(reported.schemas, places, ranks, entry);
  }
  return manifest;
}

}  // namespace headrace
