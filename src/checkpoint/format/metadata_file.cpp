#include "checkpoint/format/metadata_file.h"

#include <algorithm>
#include <utility>

#include "checkpoint/format/safetensors.h"
#include "memory/pages.h"
#include "storage/storage.h"

namespace headrace {
namespace {

// Less than this is not worth one more file to write, and to open.
constexpr std::size_t smallest_metadata_bytes = 8 << 10;
// A shorter tree takes about as much room as a reference to it.
constexpr std::size_t smallest_moved_tree_bytes = 64;
// The file's own checksums are in the manifest, so its chunks grow with it.
constexpr std::size_t most_metadata_chunks = 1024;

}  // namespace

std::optional<std::string> extract_metadata_file(Manifest& manifest) {
  if (manifest.summary.ranks == 1) return std::nullopt;
  std::size_t bytes = 0;
  for (const FileRecord& file : manifest.files) bytes += file.chunks() * sizeof(std::uint64_t);
  std::vector<TreeRecord*> trees;
  for (EntryRecord& entry : manifest.entries) {
    for (TreeRecord& tree : entry.trees) {
      if (tree.ranks.empty() || tree.json.size() < smallest_moved_tree_bytes) continue;
      check_tree(tree.json, entry.name, Error::Kind::invalid);
      trees.push_back(&tree);
      bytes += tree.json.size();
    }
  }
  if (bytes < smallest_metadata_bytes) return std::nullopt;

  SafetensorsHeader header;
  header.add("metadata", Tensor::over(nullptr, DType::u8, {static_cast<std::int64_t>(bytes)}));
  std::string content = std::move(header).finish();
  const std::size_t start = content.size();
  content.reserve(start + bytes);
  for (FileRecord& file : manifest.files) {
    file.checksums_at = content.size() - start;
    const std::vector<std::uint64_t> checksums = std::exchange(file.checksums, {});
    content.append(reinterpret_cast<const char*>(checksums.data()),
                   checksums.size() * sizeof(std::uint64_t));
  }
  for (TreeRecord* tree : trees) {
    tree->json_at = {content.size() - start, tree->json.size()};
    content += std::exchange(tree->json, {});
  }

  const std::size_t chunk_bytes =
      std::min(round_up((bytes / most_metadata_chunks) + 1, io_alignment), max_chunk_bytes);
  manifest.metadata_file = manifest.files.size();
  manifest.files.push_back(record_of(metadata_file_name, content, start, chunk_bytes));
  return content;
}

}  // namespace headrace
