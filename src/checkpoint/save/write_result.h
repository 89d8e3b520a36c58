// What each rank has saved, and how that becomes one manifest.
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

struct Report {
  // A box that the rank holds. If it has no file, it lies where the writer of that thing says.
  struct Part {
    Dims origin;
    Dims shape;
    std::int64_t thing = -1;
    std::int64_t file = -1;  // among the rank's own
    std::uint64_t offset = 0;
    std::string tied_to{};  // for a shard, an earlier tensor of its entry that has the same box

    static auto fields(auto& self) {
      return std::tie(self.origin, self.shape, self.thing, self.file, self.offset, self.tied_to);
    }
  };

  struct Held {
    std::string name;
    DType dtype = DType::u8;
    Dims shape;
    bool sharded = false;  // the ranks' parts make one tensor
    std::vector<Part> parts{};

    static auto fields(auto& self) {
      return std::tie(self.name, self.dtype, self.shape, self.sharded, self.parts);
    }
  };

  struct Entry {
    std::string name;
    std::string tree;
    std::vector<Held> tensors{};

    static auto fields(auto& self) { return std::tie(self.name, self.tree, self.tensors); }
  };

  struct Metric {
    std::string name;
    double value = 0;

    static auto fields(auto& self) { return std::tie(self.name, self.value); }
  };

  std::vector<Metric> metrics;
  std::vector<FileRecord> files;
  std::vector<Entry> entries;
  std::string nan;  // a parameter with NaN among those that the rank wrote

  static auto fields(auto& self) {
    return std::tie(self.metrics, self.files, self.entries, self.nan);
  }
};

// `places` says where each of the layout's tensors lies.
std::vector<Report::Entry> describe_entries(const Layout& layout,
                                            std::span<const Report::Part> places);

// Asks for each rank's report in turn, and keeps only what the manifest needs of it. Throws if they
// do not fit together. A metric is that of the first rank that has it.
Manifest merge(int ranks, const std::function<Report(int rank)>& report_of);

}  // namespace headrace
