#include "checkpoint/format/weight_index.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <set>
#include <utility>

#include "checkpoint/format/safetensors.h"

namespace headrace {

std::optional<std::string> weight_index(const Manifest& manifest) {
  const auto model = std::ranges::find(manifest.entries, "model", &EntryRecord::name);
  if (model == manifest.entries.end() ||
      std::ranges::count(manifest.files, weight_index_name, &FileRecord::name) > 0) {
    return std::nullopt;
  }
  nlohmann::json files = nlohmann::json::object();
  std::size_t total = 0;
  // A file stores tied tensors under one name.
  std::set<std::pair<std::size_t, std::uint64_t>> seen;
  for (const TensorRecord& tensor : model->tensors) {
    if (tensor.pieces.empty() || tensor.name.starts_with(data_prefix)) continue;
    const StoredPiece& piece = tensor.pieces.front();
    if (piece.shape != tensor.shape) return std::nullopt;
    if (!seen.emplace(piece.file, piece.offset).second || files.contains(tensor.name)) continue;
    files[tensor.name] = manifest.files[piece.file].name;
    total += Tensor::over(nullptr, tensor.dtype, tensor.shape).bytes();
  }
  return nlohmann::json{{"metadata", {{"total_size", total}}}, {"weight_map", files}}.dump(2);
}

}  // namespace headrace
