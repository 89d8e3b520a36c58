#include "checkpoint/repository/foreign.h"

#include <algorithm>
#include <cctype>
#include <string>
#include <string_view>
#include <tuple>

#include "base/errors.h"
#include "checkpoint/format/manifest.h"
#include "checkpoint/format/safetensors.h"

namespace headrace {
namespace {

using Words = std::initializer_list<std::string_view>;

// Lightning's default, lightning_logs/version_0/checkpoints, is the deepest layout in common use.
constexpr int deepest_search = 3;

std::string lower_case(std::string name) {
  for (char& c : name) c = static_cast<char>(std::tolower(static_cast<unsigned char>(c)));
  return name;
}

bool ends_with_any(std::string_view name, Words endings) {
  return std::ranges::any_of(endings, [&](std::string_view each) { return name.ends_with(each); });
}

bool has_any(std::string_view name, Words words) {
  return std::ranges::any_of(
      words, [&](std::string_view each) { return name.find(each) != std::string_view::npos; });
}

bool suggests_checkpoint(std::string_view name) {
  return has_any(name, {"checkpoint", "ckpt", "snapshot", "step", "epoch", "iter", "best", "last",
                        "latest", "final"});
}

bool suggests_model(std::string_view name) {
  return suggests_checkpoint(name) || has_any(name, {"model", "weight", "optim", "state"});
}

bool is_checkpoint_file_name(std::string_view name) {
  if (ends_with_any(name, {".pt", ".pth", ".th", ".ckpt", ".distcp", ".safetensors", ".pdparams",
                           ".pdopt", ".keras", ".nemo", ".pt.tar", ".pth.tar", ".ckpt.index"})) {
    return suggests_model(name) || !has_any(name, {"vocab", "token", "data", "cache", "config",
                                                   "args", "stats", "label", "feature"});
  }
  // These formats mostly hold data sets and arguments, so the rest of the name has to agree.
  if (ends_with_any(name, {".bin", ".pkl", ".pickle", ".npz", ".h5", ".msgpack", ".tar"})) {
    return suggests_model(name);
  }
  return name == ".metadata" || name == "trainer_state.json" || name == "_checkpoint_metadata" ||
         name == "latest_checkpointed_iteration.txt" ||
         name.find(".data-00000-of-") != std::string_view::npos;
}

bool is_checkpoint_folder_name(std::string_view name) {
  if (ends_with_any(name, {".log", ".txt", ".json", ".yaml", ".out", ".err"})) return false;
  return suggests_checkpoint(name) ||
         has_any(name, {"lightning_logs", "version_", "rank", "save", "model", "weight"}) ||
         name.find_first_not_of("0123456789") == std::string_view::npos;
}

std::string start_of(const Path& file) {
  std::string start;  // This stays empty for a folder or an unreadable file.
  probe([&] { start = storage_for(file).open(file)->read_start(SafetensorsHeader::probe_bytes); });
  return start;
}

// torch.save writes a zip archive that starts with data.pkl, or with an older option a pickle.
bool starts_as_torch_save(const Path& file) {
  const std::string start = start_of(file);
  return (start.starts_with("PK") && has_any(start, {"/data.pkl"})) ||
         start.starts_with("\x80\x02\x8a\x0a");
}

// Returns whether a file with one of our names starts in a way that none of ours could, even when
// damaged.
bool starts_as_another_tools(const Path& file, bool is_manifest) {
  const std::string start = start_of(file);
  if (is_manifest) {
    const auto common = std::min(start.size(), manifest_prefix.size());
    return (start.starts_with('{') || start.starts_with('[')) &&
           !manifest_prefix.starts_with(start.substr(0, common));
  }
  constexpr std::size_t length_bytes = 8;
  return start.size() > 2 * length_bytes && start[length_bytes] == '{' &&
         !SafetensorsHeader::is_ours(start);
}

std::optional<Path> search_below(const Path& folder, int depth) {
  std::vector<std::string> names;
  probe([&] { names = storage_for(folder).list(folder); });
  std::ranges::sort(names);
  for (const std::string& name : names) {
    Path path = folder / name;
    // Outside a step's folder, a manifest.json is more likely to describe data.
    if (name != manifest_name && is_foreign_checkpoint_file(path)) return path;
    if (depth == 0 || !is_checkpoint_folder_name(lower_case(name))) continue;
    if (auto found = search_below(path, depth - 1)) return found;
  }
  return std::nullopt;
}

}  // namespace

bool is_foreign_checkpoint_file(const Path& file) {
  const std::string name = lower_case(file.filename());
  if (name == manifest_name || name.ends_with(safetensors_suffix)) {
    return starts_as_another_tools(file, name == manifest_name);
  }
  if (name.starts_with("._")) return false;  // macOS keeps metadata in such files.
  return is_checkpoint_file_name(name) || (suggests_model(name) && starts_as_torch_save(file));
}

std::optional<Path> importable_checkpoint_of(const Path& file) {
  const std::string name = file.filename();
  const auto is_beside = [&](const char* other) {
    return storage_for(file).status(file.parent_path() / other).has_value();
  };
  const bool has_tensors = name.ends_with(safetensors_suffix) || starts_as_torch_save(file);
  const bool is_in_model_folder =
      is_beside("model.safetensors") || is_beside("model.safetensors.index.json") ||
      is_beside("adapter_model.safetensors") || is_beside("pytorch_model.bin") ||
      is_beside("pytorch_model.bin.index.json");
  if (is_beside(".metadata") || (has_tensors && is_in_model_folder)) return file.parent_path();
  return has_tensors && !name.ends_with(".distcp") ? std::optional(file) : std::nullopt;
}

bool is_checkpoint_name(const std::string& name) {
  return is_checkpoint_folder_name(lower_case(name)) || is_checkpoint_file_name(lower_case(name));
}

std::optional<Path> find_foreign_checkpoint(const Path& folder) {
  return search_below(folder, deepest_search);
}

}  // namespace headrace
