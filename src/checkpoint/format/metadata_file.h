// Every rank reads all of the manifest. So what grows with the ranks, and only some readers need,
// goes to one more safetensors file, which is read in parts and checked like any other.
#pragma once

#include <optional>
#include <string>

#include "checkpoint/format/manifest.h"

namespace headrace {

inline constexpr const char* metadata_file_name = "metadata.safetensors";

// Moves the files' checksums, and the trees that only some ranks have, out of the manifest of
// several ranks. Returns the content of the metadata file, which the manifest then lists. If there
// is little to move, it changes nothing and returns nothing.
std::optional<std::string> extract_metadata_file(Manifest& manifest);

}  // namespace headrace
