// Each rank reports what it has written, and rank 0 merges the reports into one manifest.
#pragma once

#include <cstdint>
#include <functional>
#include <span>
#include <string>
#include <tuple>
#include <vector>

#include "checkpoint/format/manifest.h"
#include "checkpoint/save/save_plan.h"

namespace headrace {

// A box that the rank holds. If `file` is negative, another rank wrote the same unique value, and
// its result gives the location.
struct PieceResult {
  Dims origin;
  Dims shape;
  std::int64_t value_id = -1;
  std::int64_t file = -1;  // An index into the rank's own files.
  std::uint64_t offset = 0;
  // For a shard, the name of an earlier tensor of its entry that has the same box.
  std::string tied_to{};

  static auto fields(auto& self) {
    return std::tie(self.origin, self.shape, self.value_id, self.file, self.offset, self.tied_to);
  }
};

struct TensorResult {
  std::string name;
  DType dtype = DType::u8;
  Dims shape;
  bool sharded = false;  // The ranks' pieces make up one tensor.
  std::vector<PieceResult> pieces{};

  static auto fields(auto& self) {
    return std::tie(self.name, self.dtype, self.shape, self.sharded, self.pieces);
  }
};

struct EntryResult {
  std::string name;
  std::string tree;
  std::vector<TensorResult> tensors{};

  static auto fields(auto& self) { return std::tie(self.name, self.tree, self.tensors); }
};

struct WriteResult {
  struct Metric {
    std::string name;
    double value = 0;

    static auto fields(auto& self) { return std::tie(self.name, self.value); }
  };

  std::vector<Metric> metrics;
  std::vector<FileRecord> files;
  std::vector<EntryResult> entries;
  std::string nan;  // The name of a parameter with NaN that this rank wrote, if there is one.

  static auto fields(auto& self) {
    return std::tie(self.metrics, self.files, self.entries, self.nan);
  }
};

// Describes the plan's entries. `places` gives the location of each of its items.
std::vector<EntryResult> describe_entries(const SavePlan& plan,
                                          std::span<const PieceResult> places);

// Builds the manifest. It asks for each rank's result in turn, keeps only what the manifest needs,
// and throws if the results do not fit together. A metric takes its value from the first rank that
// has it.
Manifest merge(int ranks, const std::function<WriteResult(int rank)>& result_of);

}  // namespace headrace
