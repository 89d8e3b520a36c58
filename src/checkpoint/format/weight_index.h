#pragma once

#include <optional>
#include <string>

#include "checkpoint/format/manifest.h"

namespace headrace {

inline constexpr const char* weight_index_name = "model.safetensors.index.json";

// Returns Hugging Face's index of the entry "model", which tells a loader which of the checkpoint's
// files hold the weights. Returns nothing if the caller has attached an index, or if a weight is in
// several pieces, which an index cannot describe.
std::optional<std::string> weight_index(const Manifest& manifest);

}  // namespace headrace
