#include "checkpoint/restore/crc_check.h"

#include <algorithm>

#include "simd/crc32.h"

namespace headrace {

CrcCheck::CrcCheck(const FileRecord& file)
    : chunk_bytes_(file.chunk_bytes), taken_((file.data_bytes / file.chunk_bytes) + 1) {}

void CrcCheck::take(std::uint64_t begin, std::uint64_t end, const std::byte* data) {
  std::uint64_t fresh = begin;  // where the current run of new chunks starts
  for (std::uint64_t at = begin; at < end; at += chunk_bytes_) {
    if (!taken_[at / chunk_bytes_].exchange(true)) continue;
    add_terms(fresh, at, data + (fresh - begin));
    fresh = std::min(at + chunk_bytes_, end);
  }
  add_terms(fresh, end, data + (fresh - begin));
}

void CrcCheck::add_terms(std::uint64_t begin, std::uint64_t end, const std::byte* data) {
  auto next = ranges_.upper_bound(begin);
  if (next != ranges_.begin()) --next;
  for (; next != ranges_.end() && next->first < end; ++next) {
    auto& [range, crc] = next->second;
    const std::uint64_t first = std::max(begin, range.offset);
    const std::uint64_t last = std::min(end, range.offset + range.bytes);
    if (first >= last) continue;
    crc ^= simd::crc32_term(simd::crc32(data + (first - begin), last - first),
                            range.offset + range.bytes - last);
  }
}

std::vector<std::uint64_t> CrcCheck::missing_chunks() const {
  std::vector<std::uint64_t> missing;
  std::uint64_t chunk = 0;
  for (const auto& [offset, sum] : ranges_) {
    chunk = std::max(chunk, offset / chunk_bytes_);
    for (; chunk * chunk_bytes_ < offset + sum.range.bytes; ++chunk) {
      if (!taken_[chunk]) missing.push_back(chunk * chunk_bytes_);
    }
  }
  return missing;
}

std::vector<CrcRange> CrcCheck::mismatches() const {
  std::vector<CrcRange> failed;
  for (const auto& [offset, sum] : ranges_) {
    if (sum.crc != sum.range.crc) failed.push_back(sum.range);
  }
  return failed;
}

}  // namespace headrace
