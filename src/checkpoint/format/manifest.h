// A checkpoint's manifest, as docs/format.md defines it.
#pragma once

#include <compare>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <tuple>
#include <vector>

#include "headrace/checkpoint.h"
#include "headrace/error.h"
#include "headrace/tensor.h"

namespace headrace {

inline constexpr const char* manifest_name = "manifest.json";
inline constexpr int format_version = 2;

// Every manifest starts with this, and its own checksum follows.
inline constexpr std::string_view manifest_prefix = R"({"headrace":{"checksum":")";
inline constexpr std::size_t checksum_digits = 16;

inline constexpr std::size_t max_manifest_bytes = std::size_t{1} << 30;
// A tree lies within this many arrays and objects of the manifest.
inline constexpr std::size_t tree_depth = 5;
inline constexpr int max_ranks = 1 << 20;
inline constexpr std::size_t max_files = std::size_t{1} << 21;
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
  // If this is set, the checksums are at this offset in the data of the metadata file instead.
  std::optional<std::uint64_t> checksums_at{};
  // An incremental save took the file from an earlier step. The manifest does not store this.
  bool is_reused = false;

  [[nodiscard]] std::uint64_t chunks() const noexcept {
    return (data_bytes + chunk_bytes - 1) / chunk_bytes;
  }

  static auto fields(auto& self) {
    return std::tie(self.name, self.header_bytes, self.header_checksum, self.data_bytes,
                    self.chunk_bytes, self.checksums, self.is_reused);
  }
};

// Lays `count` copies of a box side by side along an axis. Each is at the same offset as the one
// before, in the file whose index is higher by `file_step`.
struct Repeat {
  std::size_t axis = 0;
  std::int64_t count = 1;
  std::size_t file_step = 0;

  friend auto operator<=>(const Repeat&, const Repeat&) = default;
};

// A box of a tensor, stored row-major. With `repeats`, it is the first tile of a grid of such
// boxes: see tiles.h.
struct StoredPiece {
  std::size_t file = 0;
  std::uint64_t offset = 0;  // The offset within the file's data.
  Dims origin;
  Dims shape;
  std::vector<Repeat> repeats{};  // At most one for each axis.

  friend auto operator<=>(const StoredPiece&, const StoredPiece&) = default;
};

// The ranks first, first + step, and so on.
struct RankRange {
  int first = 0;
  int count = 1;
  int step = 1;
};

// A record applies to the ranks that it lists. One that lists none applies to all other ranks.
using Ranks = std::vector<RankRange>;

// Returns how many ranks the list has before `rank`, or nothing if it does not have that rank.
std::optional<int> position_in(const Ranks& ranks, int rank);

struct TensorRecord {
  std::string name;
  DType dtype = DType::u8;
  Dims shape;
  std::vector<StoredPiece> pieces{};
  Ranks ranks{};
  // If this is not 0, each listed rank has a value of its own. That of the rank at position n is at
  // the same offset as the first rank's, in the file whose index is higher by n times this.
  std::size_t file_step = 0;
};

// A range of the data of the metadata file.
struct MetadataRange {
  std::uint64_t offset = 0;
  std::uint64_t bytes = 0;
};

struct TreeRecord {
  std::string json;
  Ranks ranks{};
  std::optional<MetadataRange> json_at{};  // If this is set, the text is there instead.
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
  // The index of the file that holds what only some readers need: see metadata_file.h.
  std::optional<std::size_t> metadata_file{};
};

// Describes a file whose content is in memory.
FileRecord record_of(std::string name, std::string_view content, std::size_t header_bytes,
                     std::size_t chunk_bytes);

// Returns the name of one file of a series: the pattern, with the number in place of its "{}".
std::string numbered_name(std::string pattern, int number);

// Throws an error of this kind unless the entry's tree is JSON that a manifest can hold.
void check_tree(std::string_view json, const std::string& entry, Error::Kind kind);

// Serializes the manifest. Throws if the text would exceed a limit of the reader, so that every
// saved checkpoint can be read.
std::string to_text(const Manifest& manifest);

// These verify the checksum and parse the text. They throw Kind::damaged with the cause, and the
// caller adds the path.
StepMetadata parse_summary(std::string_view content);
Manifest parse_manifest(std::string_view content);
// This gives a manifest without its entries.
Manifest parse_files(std::string_view content);

// Throws Kind::damaged unless the records are consistent: see docs/format.md.
void validate(const Manifest& manifest);

// Returns whether the tensor's pieces, which must lie within it, cover each element exactly once.
bool is_covered(const TensorRecord& tensor);

// Returns whether `name` can only mean a file directly inside a folder.
bool is_plain_file_name(std::string_view name);

}  // namespace headrace
