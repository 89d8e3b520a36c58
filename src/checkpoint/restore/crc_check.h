#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <map>
#include <vector>

#include "checkpoint/format/manifest.h"

namespace headrace {

// A range of a file that has a CRC-32, as each member of a zip archive does.
struct CrcRange {
  std::uint64_t offset = 0;
  std::uint64_t bytes = 0;
  std::uint32_t crc = 0;
};

// Checks some ranges of one file, from chunks that are read in any order and on any threads.
class CrcCheck {
 public:
  explicit CrcCheck(const FileRecord& file);

  // Adds a range to check. All such calls come before the first `take`.
  void expect(const CrcRange& range) { ranges_.try_emplace(range.offset, range); }
  // Takes whole chunks into account, unless it already has. It is thread-safe.
  void take(std::uint64_t begin, std::uint64_t end, const std::byte* data);

  // Returns the offsets of the chunks that the ranges still need.
  [[nodiscard]] std::vector<std::uint64_t> missing_chunks() const;
  // Returns the ranges that do not match their CRC. No chunk may be missing.
  [[nodiscard]] std::vector<CrcRange> mismatches() const;

 private:
  struct Sum {
    explicit Sum(const CrcRange& of) : range(of) {}

    CrcRange range;
    std::atomic<std::uint32_t> crc = 0;
  };

  void add_terms(std::uint64_t begin, std::uint64_t end, const std::byte* data);

  std::uint64_t chunk_bytes_;
  std::vector<std::atomic<bool>> taken_;  // for each chunk
  std::map<std::uint64_t, Sum> ranges_;   // by offset
};

}  // namespace headrace
