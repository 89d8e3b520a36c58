#pragma once

#include <cstddef>
#include <optional>
#include <string>
#include <tuple>
#include <vector>

#include "checkpoint/repository/warnings.h"
#include "checkpoint/restore/checkpoint_source.h"

namespace headrace {

struct FileOrder {
  std::size_t file = 0;  // An index into the manifest's files.
  // If this is set, it is a file in the directory with the same bytes, to be duplicated there.
  std::string same{};
  bool checks_same = false;  // That file is read and checked first.

  static auto fields(auto& self) { return std::tie(self.file, self.same, self.checks_same); }
};

// Copies files of a checkpoint into `folder`, which is in `directory`, and makes them durable. Each
// is written in order, and no byte is written before it has matched its checksum. Several files are
// copied at once, with blocks that together fit in `memory_budget`, unless an upload needs more for
// one part.
void copy_files(CheckpointSource& source, const std::vector<FileOrder>& files,
                const Path& directory, const Path& folder, std::optional<std::size_t> memory_budget,
                PendingWarnings& warnings);

}  // namespace headrace
