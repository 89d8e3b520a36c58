#include "checkpoint/restore/edited_files.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <tuple>

#include "base/errors.h"
#include "checkpoint/format/metadata_file.h"
#include "checkpoint/repository/name_format.h"

namespace headrace {

Manifest accept_edits(const Folder& folder, Manifest manifest) {
  if (std::ranges::count(manifest.files, trainer_state_name, &FileRecord::name) == 0)
    return manifest;
  for (FileRecord& record : manifest.files) {
    const bool is_json = record.name.ends_with("config.json");
    const bool is_text = record.name == "README.md" || record.name.ends_with(".jinja");
    if (record.header_bytes != 0 || !(is_json || is_text)) continue;
    // A file that cannot be read fails again, and throws, when it is checked.
    std::ignore = attempt([&] {
      const auto file = folder.open(record.name, Io::buffered);
      const std::string content = file->read_start(file->size().value_or(0));
      if (is_json ? nlohmann::json::accept(content) : !content.empty())
        record = record_of(record.name, content, 0, record.chunk_bytes);
    });
  }
  return manifest;
}

}  // namespace headrace
