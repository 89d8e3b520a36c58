// The first line of a manifest, and the checksums that it and the later lines hold as text.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "checkpoint/format/manifest.h"

namespace headrace {

// Returns the start of a manifest, up to the end of the summary. `seal` fills in its checksum.
std::string summary_text(const StepMetadata& summary);
void seal(std::string& manifest);

std::string to_hex(std::span<const std::uint64_t> checksums);
std::vector<std::uint64_t> from_hex(std::string_view digits);

}  // namespace headrace
