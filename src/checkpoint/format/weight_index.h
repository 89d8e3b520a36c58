#pragma once

#include <optional>
#include <string>

#include "checkpoint/format/manifest.h"

namespace headrace {

inline constexpr const char* weight_index_name = "model.safetensors.index.json";

// Returns the index through which Hugging Face's `from_pretrained` finds weights that several ranks
// wrote. Returns nothing for one rank, whose weights are all in model.safetensors.
std::optional<std::string> weight_index(const Manifest& manifest);

}  // namespace headrace
