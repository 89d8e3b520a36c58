// Recognizes the checkpoints of other tools by their files' names and first bytes.
#pragma once

#include <optional>
#include <string>

#include "storage/storage.h"

namespace headrace {

// Returns whether the file is a checkpoint, or part of one, that headrace did not write. A file
// with one of our names that is empty, cut short or zeroed may have been ours, and so is not
// foreign.
bool is_foreign_checkpoint_file(const Path& file);

// Returns whether a file or folder of this name is likely to be, or to hold, a checkpoint.
bool is_checkpoint_name(const std::string& name);

// Returns such a file in the folder. It also looks a few levels down, in subfolders that are named
// as checkpoints usually are. A folder that cannot be listed has none.
std::optional<Path> find_foreign_checkpoint(const Path& folder);

// Returns what `hr.open` takes to read the checkpoint of which `file` is a part, if it can read it.
std::optional<Path> importable_checkpoint_of(const Path& file);

}  // namespace headrace
