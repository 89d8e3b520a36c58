// Each rank reports what it has written, and rank 0 merges the reports into one manifest.
//
// A report is a list of parts, which are cut so that most are equal on most ranks, and so reach
// rank 0 only once. The first is a WriteResult, and each entry adds those of ReportPart.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <tuple>
#include <vector>

#include "checkpoint/coordinator/distinct_parts.h"
#include "checkpoint/format/manifest.h"
#include "checkpoint/save/save_plan.h"

namespace headrace {

// Where a rank's piece is stored. If it has a `value_id`, that tells the place, since another rank
// may have written it.
struct PiecePlace {
  std::int64_t value_id = -1;
  std::size_t file = 0;  // An index into the rank's own files.
  std::uint64_t offset = 0;

  static auto fields(auto& self) { return std::tie(self.value_id, self.file, self.offset); }
};

// What a rank reports besides its entries.
struct WriteResult {
  struct Metric {
    std::string name;
    double value = 0;

    static auto fields(auto& self) { return std::tie(self.name, self.value); }
  };

  std::vector<Metric> metrics;
  std::vector<FileRecord> files;
  std::vector<PiecePlace> values;  // The unique values that this rank wrote.
  std::string nan;  // The name of a parameter with NaN that this rank wrote, if there is one.

  static auto fields(auto& self) {
    return std::tie(self.metrics, self.files, self.values, self.nan);
  }
};

// The parts of one entry. Their numbers are those of `wire::put_number`.
enum ReportPart : std::uint8_t {
  // The entry's name. Then, for each tensor: its name, dtype, whether it is sharded, the number of
  // its axes, and its whole shape.
  schema_part,
  tree_part,
  // These two have the pieces of the plain tensors, and those of the sharded ones. A piece is its
  // `value_id` plus 1, followed by its file and offset if that gives 0. A shard's piece goes on
  // with its tie, origin and shape. The part ends with a table of 32-bit offsets: where each
  // tensor's pieces begin, and where the last one's end. The table is in reverse order.
  wholes_part,
  shards_part,
  parts_per_entry,
};

class ReportBuilder {
 public:
  explicit ReportBuilder(const WriteResult& result);

  void add_entry(std::string_view name, std::string tree);
  // A plain tensor has one piece, or none if it is empty.
  void add_tensor(std::string_view name, DType dtype, const Dims& shape, bool sharded);
  void add_whole(const PiecePlace& place);
  // `tie` is 0, or the position from 1 of an earlier tensor of the entry that has the same box.
  void add_shard(const PiecePlace& place, std::size_t tie, const Dims& origin, const Dims& shape);

  Parts finish() &&;

 private:
  std::string& part(ReportPart which) { return parts_[parts_.size() - parts_per_entry + which]; }
  void end_entry();

  Parts parts_;
  std::vector<std::size_t> whole_starts_;
  std::vector<std::size_t> shard_starts_;
};

// Returns a rank's report. `places` gives the location of each item of the plan.
Parts report_of(const WriteResult& result, const SavePlan& plan,
                std::span<const PiecePlace> places);

// Builds the manifest, and throws if the reports do not fit together. A metric takes its value from
// the first rank that has it.
Manifest merge(const DistinctParts& reports);

}  // namespace headrace
