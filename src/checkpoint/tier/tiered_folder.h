#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <tuple>
#include <vector>

#include "checkpoint/restore/checkpoint_source.h"

namespace headrace {

struct FileInMemory {
  std::string name;
  std::string content;

  static auto fields(auto& self) { return std::tie(self.name, self.content); }
};

// Opens a step whose files are in several places. It looks for each in `on_node`, in `received` and
// in `stored`, any of which may be empty. `has_file` says which files of the manifest are on some
// node. One that is only on another node is left for a rank of that node to read. Errors name
// `directory` if the step has no folder here.
std::unique_ptr<CheckpointSource> open_tiered(const Path& directory, const Path& on_node,
                                              const Path& stored,
                                              std::vector<FileInMemory> received,
                                              const std::vector<std::uint8_t>& has_file);

}  // namespace headrace
