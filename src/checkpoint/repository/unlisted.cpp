#include "checkpoint/repository/unlisted.h"

#include <algorithm>
#include <cerrno>
#include <charconv>
#include <iomanip>
#include <string_view>
#include <tuple>

#include "base/errors.h"
#include "checkpoint/format/safetensors.h"
#include "checkpoint/repository/foreign.h"
#include "checkpoint/repository/name_format.h"
#include "checkpoint/repository/step_reading.h"
#include "storage/url.h"

namespace headrace {
namespace {

using Type = Unlisted::Type;

// The last number in a name, which is the step in checkpoint-500 and in epoch=3-step=400.ckpt.
std::optional<std::int64_t> last_number_in(const Path& path) {
  const std::string name = path.stem();
  const std::size_t last = name.find_last_of("0123456789");
  if (last == std::string::npos) return std::nullopt;
  std::int64_t number = 0;
  const char* first = name.data() + (name.find_last_not_of("0123456789", last) + 1);
  const auto result = std::from_chars(first, name.data() + last + 1, number);
  return result.ec == std::errc() ? std::optional(number) : std::nullopt;
}

// Returns whether it is step-N or checkpoint-N, in any of their usual spellings.
bool is_numbered_step(std::string_view name) {
  const std::size_t last_letter = name.find_last_not_of("0123456789");
  const std::string_view stem = name.substr(0, name.find_last_not_of("-_", last_letter) + 1);
  return last_letter + 1 < name.size() && (stem == "step" || stem == "checkpoint");
}

Unlisted foreign_checkpoint(const Path& path, const Path& file) {
  const std::string evidence =
      file == path ? "" : text(" (it has ", file.lexically_relative(path).native(), ")");
  const auto importable = importable_checkpoint_of(file);
  const std::string remedy =
      importable
          ? text("; import it with hr.open(", std::quoted(importable->native()), ").restore(state)")
          : ", which headrace cannot read; load it with the tool that wrote it";
  return {Type::foreign, path, last_number_in(path),
          text(path.native(), " looks like another tool's checkpoint", evidence, remedy)};
}

Unlisted renamed_checkpoint(const Path& folder) {
  std::optional<std::int64_t> step;
  probe([&] { step = summary_of(folder).step; });
  std::string remedy = "its manifest is damaged";
  if (storage_for(folder).status(folder / trainer_state_name)) {
    remedy = "resume it with hr.transformers.Trainer";
  } else if (step) {
    remedy = text("rename it to ", NameFormat().folder_name(*step));
  }
  return {Type::renamed, folder, step ? step : last_number_in(folder),
          text(folder.native(), " is a headrace checkpoint that is not named step-N; ", remedy)};
}

// For a folder with a step's name that Catalog does not list.
Unlisted unlisted_step(const Path& folder) {
  if (const auto file = find_foreign_checkpoint(folder)) return foreign_checkpoint(folder, *file);
  const std::vector<std::string> names = storage_for(folder).list(folder);
  if (std::ranges::count(names, manifest_name) > 0) {
    return foreign_checkpoint(folder, folder / manifest_name);
  }
  const bool has_tensors = std::ranges::any_of(names, [](const std::string& name) {
    return name.find(safetensors_suffix) != std::string::npos;
  });
  return {names.empty() || has_tensors ? Type::incomplete : Type::leftover, folder,
          last_number_in(folder),
          text(folder.native(), names.empty() ? " is empty" : " has no manifest.json",
               ", as after a purge or a copy that was cut short; copy the step again, or delete "
               "the folder")};
}

bool is_directory_of_steps(const Path& folder) {
  return std::ranges::any_of(storage_for(folder).list(folder), [&](const std::string& name) {
    return last_number_in(name) && has_our_manifest(folder / name);
  });
}

std::optional<Unlisted> examine(const Path& path) {
  const Storage& storage = storage_for(path);
  const std::string name = path.filename();
  const auto step = NameFormat().step_named(name);
  if (const auto problem = storage.dangling_link_problem(path)) {
    if (!is_checkpoint_name(name)) return std::nullopt;
    return Unlisted{is_numbered_step(name) ? Type::incomplete : Type::renamed, path,
                    last_number_in(path), *problem};
  }
  const auto status = storage.status(path);
  if (!status) return std::nullopt;  // A writer has just deleted it.
  if (status->is_regular) {
    if (name.ends_with(safetensors_suffix) && is_our_safetensors(path)) {
      return Unlisted{Type::renamed, path, std::nullopt,
                      text(path.native(),
                           " is a file of one step, whose manifest is missing or "
                           "damaged; open the directory that holds the steps")};
    }
    const bool is_foreign = step || (name != manifest_name && is_foreign_checkpoint_file(path));
    return is_foreign ? std::optional(foreign_checkpoint(path, path)) : std::nullopt;
  }
  const bool is_listed = (step || name_stood_for(name) != name) && was_checkpoint(path);
  if (is_listed || name.starts_with('.')) return std::nullopt;
  if (!step && (has_our_manifest(path) || looks_like_checkpoint(path)))
    return renamed_checkpoint(path);
  if (is_numbered_step(name)) {
    const Unlisted found = unlisted_step(path);
    // A folder that has changed meanwhile is still being written.
    const bool has_changed = storage.status(path) != status;
    const bool is_users = !step && found.type == Type::leftover;
    return has_changed || is_users ? std::nullopt : std::optional(found);
  }
  if (is_directory_of_steps(path)) {
    return Unlisted{Type::renamed, path, std::nullopt,
                    text(path.native(),
                         " holds headrace checkpoints; to resume from them, pass "
                         "that folder as the directory")};
  }
  if (!is_checkpoint_name(name) && !storage.status(path / ".metadata")) return std::nullopt;
  if (const auto file = find_foreign_checkpoint(path)) return foreign_checkpoint(path, *file);
  return std::nullopt;
}

}  // namespace

void prefetch_directory(const Path& directory) {
  if (!is_url(directory)) return;
  std::vector<Path> paths;
  for (const std::string& name : storage_for(directory).list(directory)) {
    paths.push_back(directory / name / "");
    if (last_number_in(name)) paths.push_back(directory / name / manifest_name);
  }
  storage_for(directory).prefetch(paths);
}

std::vector<Unlisted> find_unlisted(const Path& directory) {
  const CachedLookups scope;
  std::vector<std::string> names = storage_for(directory).list(directory);
  std::ranges::sort(names);
  prefetch_directory(directory);
  std::vector<Unlisted> all;
  for (const std::string& name : names) {
    try {
      if (auto found = examine(directory / name)) all.push_back(std::move(*found));
    } catch (const Error& error) {
      // Another user's folder, such as lost+found, or something that is no folder at all.
      if (error.system_code() != EACCES && error.system_code() != ENOTDIR) throw;
    }
  }
  return all;
}

bool is_foreign_step(const Path& folder) {
  return !was_checkpoint(folder) && unlisted_step(folder).type == Type::foreign;
}

}  // namespace headrace
