// The CRC-32 of zip archives, which is the checksum that torch.save writes.
#pragma once

#include <cstddef>
#include <cstdint>

namespace headrace::simd {

std::uint32_t crc32(const std::byte* data, std::size_t bytes) noexcept;

// Returns what a part of a message adds to the CRC of the whole, given the part's own CRC and the
// number of bytes that follow it. The CRC of the whole is the XOR of these over all its parts.
std::uint32_t crc32_term(std::uint32_t crc, std::uint64_t bytes_after) noexcept;

}  // namespace headrace::simd
