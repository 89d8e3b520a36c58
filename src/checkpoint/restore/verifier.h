#pragma once

#include "checkpoint/restore/checkpoint_source.h"

namespace headrace {

// Describes what is wrong with one file of a checkpoint.
struct FileError {
  std::string file;
  bool is_damage = false;  // false if the file merely could not be read, as without permission
  std::vector<std::string> problems{};
  // The entry and name of each tensor that has bytes in a chunk that failed.
  std::vector<std::pair<std::string, std::string>> tensors{};
};

// Reads every file from the disk, bypassing the page cache, and checks every checksum. Unlike a
// restore, it continues after damage, and gives all the files that failed. It calls `advance` on
// this thread with the number of bytes done since the last call, and `advance` may throw.
std::vector<FileError> verify_files(CheckpointSource& source,
                                    const std::function<void(std::uint64_t)>& advance);

}  // namespace headrace
