// A checkpoint's manifest, as docs/format.md defines it.
#pragma once

#include <compare>
#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>
#include <tuple>
#include <vector>

#include "headrace/checkpoint.h"
#include "headrace/tensor.h"

namespace headrace {

inline constexpr const char* manifest_name = "manifest.json";
inline constexpr int format_version = 1;

// Every manifest starts with this, and its own checksum follows.
inline constexpr std::string_view manifest_prefix = R"({"headrace":{"checksum":")";
inline constexpr std::size_t checksum_digits = 16;

inline constexpr std::size_t max_manifest_bytes = std::size_t{1} << 30;
inline constexpr std::size_t max_manifest_depth = 256;
inline constexpr std::size_t max_tensor_rank = 64;
inline constexpr std::size_t max_chunk_bytes = 64 << 20;

// The part of a manifest that listing and retention need. Its form is the same in every format
// version.
struct StepMetadata {
  int version = format_version;
  std::int64_t step = 0;
  std::int64_t sequence = 0;  // The order of commits. See CheckpointId.
  int ranks = 1;
  Metrics metrics{};
  std::int64_t branch = 0;
  History continues{};  // This ends with the checkpoint that this one continues.
  // Other checkpoints that its job knew to be damaged.
  std::vector<CheckpointId> damaged{};
  std::string nan{};  // The name of a parameter that holds NaN, if any does.
  // The positions in the history of the stock Trainer's checkpoints that were in the same
  // directory.
  std::vector<CheckpointId> stock{};

  [[nodiscard]] CheckpointId id() const noexcept { return {sequence, step, branch}; }
};

struct FileRecord {
  std::string name;
  std::uint64_t header_bytes = 0;  // This is 0 for a file that is not safetensors.
  std::uint64_t header_checksum = 0;
  std::uint64_t data_bytes = 0;
  std::uint64_t chunk_bytes = 0;
  std::vector<std::uint64_t> checksums{};  // One for each chunk of the data.

  static auto fields(auto& self) {
    return std::tie(self.name, self.header_bytes, self.header_checksum, self.data_bytes,
                    self.chunk_bytes, self.checksums);
  }
};

// A box of a tensor, stored row-major.
struct StoredPiece {
  std::size_t file = 0;
  std::uint64_t offset = 0;  // The offset within the file's data.
  Dims origin;
  Dims shape;

  friend auto operator<=>(const StoredPiece&, const StoredPiece&) = default;
};

// A record applies to the ranks that it lists. One that lists none applies to all other ranks.
using Ranks = std::vector<int>;

struct TensorRecord {
  std::string name;
  DType dtype = DType::u8;
  Dims shape;
  std::vector<StoredPiece> pieces{};
  Ranks ranks{};
};

struct TreeRecord {
  std::string json;
  Ranks ranks{};
};

struct EntryRecord {
  std::string name;
  std::vector<TreeRecord> trees{};
  std::vector<TensorRecord> tensors{};
};

struct Manifest {
  StepMetadata summary;
  std::vector<FileRecord> files;
  std::vector<EntryRecord> entries;
};

// Serializes the manifest. Throws if the text would exceed a limit of the reader, so that every
// saved checkpoint can be read.
std::string to_text(const Manifest& manifest);

// These verify the checksum and parse the text. They throw Kind::damaged with the cause, and the
// caller adds the path.
StepMetadata parse_summary(std::string_view content);
Manifest parse_manifest(std::string_view content);

// Throws Kind::damaged unless the records are consistent: see docs/format.md.
void validate(const Manifest& manifest);

// Returns whether the tensor's pieces, which must lie within it, cover each element exactly once.
bool is_covered(const TensorRecord& tensor);

// Returns whether `name` can only mean a file directly inside a folder.
bool is_plain_file_name(std::string_view name);

}  // namespace headrace
