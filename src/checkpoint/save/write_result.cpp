#include "checkpoint/save/write_result.h"

#include <ranges>
#include <unordered_map>
#include <utility>

#include "checkpoint/coordinator/serialization.h"

namespace headrace {
namespace {

void put_place(std::string& out, const PiecePlace& place) {
  wire::put_number(out, place.value_id + 1);
  if (place.value_id >= 0) return;
  wire::put_number(out, place.file);
  wire::put_number(out, place.offset);
}

void put_table(std::string& out, std::vector<std::size_t> starts) {
  if (starts.empty()) return;
  if (out.size() > UINT32_MAX) fail(Kind::invalid, "an entry has too many tensors; split it");
  starts.push_back(out.size());
  for (const std::size_t start : starts | std::views::reverse)
    wire::put(out, static_cast<std::uint32_t>(start));
}

}  // namespace

ReportBuilder::ReportBuilder(const WriteResult& result) : parts_{wire::encode(result)} {}

void ReportBuilder::add_entry(std::string_view name, std::string tree) {
  end_entry();
  parts_.resize(parts_.size() + parts_per_entry);
  wire::put_bytes(part(schema_part), name);
  part(tree_part) = std::move(tree);
}

void ReportBuilder::end_entry() {
  if (parts_.size() == 1) return;
  put_table(part(wholes_part), std::exchange(whole_starts_, {}));
  put_table(part(shards_part), std::exchange(shard_starts_, {}));
}

void ReportBuilder::add_tensor(std::string_view name, DType dtype, const Dims& shape,
                               bool sharded) {
  std::string& out = part(schema_part);
  wire::put_bytes(out, name);
  wire::put_number(out, dtype);
  wire::put_number(out, sharded);
  wire::put_number(out, shape.size());
  for (const std::int64_t extent : shape) wire::put_number(out, extent);
  (sharded ? shard_starts_ : whole_starts_)
      .push_back(part(sharded ? shards_part : wholes_part).size());
}

void ReportBuilder::add_whole(const PiecePlace& place) { put_place(part(wholes_part), place); }

void ReportBuilder::add_shard(const PiecePlace& place, std::size_t tie, const Dims& origin,
                              const Dims& shape) {
  std::string& out = part(shards_part);
  put_place(out, place);
  wire::put_number(out, tie);
  for (const std::int64_t start : origin) wire::put_number(out, start);
  for (const std::int64_t extent : shape) wire::put_number(out, extent);
}

Parts ReportBuilder::finish() && {
  end_entry();
  return std::move(parts_);
}

Parts report_of(const WriteResult& result, const SavePlan& plan,
                std::span<const PiecePlace> places) {
  ReportBuilder report(result);
  for (const auto& named : plan.entries()) {
    report.add_entry(named.entry, named.tree);
    // For each item that is a shard, the position from 1 of the first tensor that has it.
    std::unordered_map<std::size_t, std::size_t> first_positions;
    std::size_t position = 0;
    for (std::string_view last; const auto& [name, index, portion] : named.tensors) {
      const Tensor& tensor = plan.items()[index].tensor;
      if (position == 0 || name != last) {
        report.add_tensor(name, tensor.dtype, portion ? portion->whole : tensor.shape,
                          portion.has_value());
        last = name;
        ++position;
      }
      if (tensor.bytes() == 0) continue;
      if (!portion) {
        report.add_whole(places[index]);
        continue;
      }
      const auto [first, is_new] = first_positions.try_emplace(index, position);
      const bool is_tied = !is_new && portion->whole != tensor.shape;
      report.add_shard(places[index], is_tied ? first->second : 0, portion->origin, tensor.shape);
    }
  }
  return std::move(report).finish();
}

}  // namespace headrace
