#include "checkpoint/repository/aliases.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <string>
#include <tuple>

#include "base/errors.h"
#include "checkpoint/format/manifest.h"

namespace headrace {
namespace {

constexpr std::string_view mark_prefix = "relinking-";
constexpr std::size_t max_aliases_bytes = 1 << 20;

}  // namespace

Aliases::Aliases(const Path& root) : storage_(storage_for(root)), root_(storage_.resolve(root)) {}

Path Aliases::folder_of(std::int64_t step) const { return root_ / NameFormat().folder_name(step); }

Path Aliases::mark_of(std::int64_t step) const {
  return root_ / NameFormat().private_folder() / text(mark_prefix, NameFormat().folder_name(step));
}

bool Aliases::takes_aliases(std::int64_t step) const {
  return storage_.exists(folder_of(step) / aliases_file_name);
}

std::optional<std::vector<Path>> Aliases::first_aliases(std::int64_t step) const {
  std::vector<Path> names;
  const auto read = [&] {
    const auto file = storage_.open(folder_of(step) / aliases_file_name);
    const auto record = nlohmann::json::parse(file->read_start(max_aliases_bytes));
    for (const auto& name : record.at("names")) names.push_back(root_ / name.get<std::string>());
  };
  return attempt(read) ? std::nullopt : std::optional(names);
}

std::optional<std::int64_t> Aliases::step_behind(const Path& name) const {
  if (storage_.type(name) != FileType::symlink) return std::nullopt;
  // A link into another directory does not own what it leads to.
  const Path folder = storage_.resolve(name);
  if (folder.parent_path() != root_) return std::nullopt;
  return NameFormat().step_named(folder.filename().native());
}

bool Aliases::has_alias(std::int64_t step) const {
  auto names = first_aliases(step);
  // Without the record, an alias in a subfolder could not be found, so the step counts as linked.
  if (!names) return true;
  for (const std::string& name : storage_.list(root_)) names->push_back(root_ / name);
  return std::ranges::any_of(*names, [&](const Path& name) { return step_behind(name) == step; });
}

bool Aliases::is_copy(const Path& name) const {
  return storage_.type(name) == FileType::directory && storage_.exists(name / aliases_file_name) &&
         storage_.exists(name / manifest_name) &&
         !NameFormat().step_named(name.filename().native());
}

void Aliases::check_name(const Path& name) const {
  if (storage_.type(name) == FileType::directory && !is_copy(name)) {
    fail(Kind::invalid, name.native(), " is a folder, and not a checkpoint's name; move it away");
  }
}

void Aliases::mark(std::int64_t step) const {
  std::ignore = attempt([&] { storage_.write_file(mark_of(step), {}); });
}

void Aliases::unmark(std::int64_t step) const {
  std::ignore = attempt([&] { storage_.remove(mark_of(step)); });
}

std::vector<std::int64_t> Aliases::marked() const {
  std::vector<std::int64_t> steps;
  for (const std::string& name : storage_.list(root_ / NameFormat().private_folder())) {
    if (!name.starts_with(mark_prefix)) continue;
    if (const auto step = NameFormat().step_named(name.substr(mark_prefix.size())))
      steps.push_back(*step);
  }
  return steps;
}

void Aliases::update(const AliasUpdate& update, const Path& target, StepFolders& folders) const {
  for (const auto* names : {&update.names, &update.removed}) {
    for (const Path& name : *names) {
      if (const auto step = step_behind(name)) mark(*step);
    }
  }
  for (const Path& name : update.names) point(name, storage_.resolve(target), folders);
  for (const Path& name : update.removed) {
    if (std::ranges::count(update.names, name) > 0 || !storage_.exists(name)) continue;
    is_copy(name) ? folders.discard(name) : void(storage_.remove(name));
    storage_.sync_folder(name.parent_path());
  }
}

void Aliases::point(const Path& name, const Path& target, StepFolders& folders) const {
  const Path parent = name.parent_path();
  const Path draft = parent / ".headrace-link";
  // A link cannot replace a folder atomically, but Lightning takes this name too for a "last".
  const Path aside =
      parent / text(name.stem().native(), replaced_suffix, name.extension().native());
  storage_.make_folders(parent);
  storage_.remove(draft);
  storage_.make_link(draft, target.lexically_relative(parent));
  if (is_copy(name)) storage_.rename(name, aside);
  storage_.rename(draft, name);
  storage_.sync_folder(parent);
  if (is_copy(aside)) folders.discard(aside);
}

}  // namespace headrace
