#include "checkpoint/repository/catalog.h"

#include <fcntl.h>

#include <algorithm>
#include <cerrno>
#include <charconv>
#include <tuple>

#include "checkpoint/repository/foreign.h"
#include "checkpoint/repository/lineage.h"
#include "checkpoint/safetensors.h"
#include "core/fail.h"

namespace headrace {
namespace {

constexpr std::string_view folder_prefix = "step-";

Summary summary_in(const File& folder, std::int64_t step) {
  try {
    Summary summary = parse_summary(read_manifest(folder));
    if (summary.step != step) {
      fail(Kind::damaged, "it records step ", summary.step, ", but the folder is named ",
           folder.path().filename().native(), "; rename the folder to ", folder_name(summary.step));
    }
    return summary;
  } catch (const Error& error) {
    blame(folder.path() / manifest_name, error);
  }
}

}  // namespace

std::string folder_name(std::int64_t step) {
  return std::string(folder_prefix) + std::to_string(step);
}

std::optional<std::int64_t> step_named(std::string_view name) {
  std::int64_t step = -1;
  if (name.starts_with(folder_prefix)) {
    std::ignore =
        std::from_chars(name.data() + folder_prefix.size(), name.data() + name.size(), step);
  }
  return step >= 0 && folder_name(step) == name ? std::optional(step) : std::nullopt;
}

std::string read_manifest(const File& folder) {
  const File file(folder, manifest_name, O_RDONLY | O_NONBLOCK);
  const auto size = file.size();
  if (!size || *size > max_manifest_bytes) {
    fail(Kind::damaged, "it is not a file of at most ", max_manifest_bytes, " bytes");
  }
  return file.read_start(*size);
}

File open_folder(const Path& path) try {
  return {path, O_RDONLY | O_DIRECTORY};
} catch (const Error& error) {
  blame(path, error);
}

Manifest manifest_in(const File& folder) try {
  return parse_manifest(read_manifest(folder));
} catch (const Error& error) {
  blame(folder.path() / manifest_name, error);
}

Summary summary_of(const Path& folder) try {
  return parse_summary(read_manifest(File(folder, O_RDONLY | O_DIRECTORY)));
} catch (const Error& error) {
  blame(folder / manifest_name, error);
}

bool is_our_safetensors(const Path& path) {
  bool ours = false;
  // One that cannot be read is not known to be ours.
  return path.native().ends_with(safetensors_suffix) && !attempt([&] {
           const File file(path, O_RDONLY | O_NONBLOCK);
           ours = SafetensorsHeader::is_ours(file.read_start(SafetensorsHeader::probe_bytes));
         }) &&
         ours;
}

bool was_checkpoint(const Path& folder) {
  const std::vector<std::string> names = names_in(folder);
  const auto is_ours = [&](const std::string& name) { return is_our_safetensors(folder / name); };
  return (std::ranges::count(names, manifest_name) > 0 &&
          !is_foreign_checkpoint_file(folder / manifest_name)) ||
         std::ranges::any_of(names, is_ours);
}

bool has_our_manifest(const Path& folder) {
  std::string start;
  std::ignore = attempt([&] {
    start = File(folder / manifest_name, O_RDONLY | O_NONBLOCK).read_start(manifest_prefix.size());
  });
  return start == manifest_prefix;
}

bool looks_like_checkpoint(const Path& folder) {
  if (step_named(folder.filename().native())) return was_checkpoint(folder);
  return std::ranges::any_of(
      names_in(folder), [&](const std::string& name) { return is_our_safetensors(folder / name); });
}

void blame(const Path& file, const Error& error) {
  if (error.kind() == Kind::damaged)
    fail(Kind::damaged, file.native(), " is damaged: ", error.what());
  if (error.kind() == Kind::invalid)
    fail(Kind::invalid, "cannot read ", file.native(), ": ", error.what());
  const int code = error.system_code();
  const bool lost = code == ENOENT || code == EIO || code == EBADMSG || code == EUCLEAN ||
                    code == ELOOP || code == ESTALE || code == ENXIO;
  throw Error(lost ? Kind::damaged : error.kind(), error.what(), code);
}

std::int64_t newest_sequence(const std::vector<Listed>& listed) {
  return listed.empty() || !listed.back().summary ? 0 : listed.back().summary->sequence;
}

void mark_abandoned(const Path& directory, std::vector<Listed>& listed) {
  Heads heads;
  for (const Listed& each : listed) {
    if (each.summary) heads.add(*each.summary);
  }
  // The second is the private folder of the Hugging Face Trainer's directory.
  for (const char* folder : {private_folder, "_headrace"}) {
    // Without the record, the checkpoints themselves still show the rollback.
    std::ignore = attempt([&] {
      const Path record = directory / folder / rollback_name;
      if (!status_of(record)) return;
      heads.add(parse_summary(File(record, O_RDONLY | O_NONBLOCK).read_start(2 << 20)));
    });
  }
  for (Listed& each : listed) each.abandoned = each.summary && heads.abandons(*each.summary);
}

std::vector<Listed> Catalog::list() {
  std::optional<std::vector<Listed>> listed;
  std::set<std::string> suspects;
  while (!listed) listed = try_to_list(suspects);
  std::ranges::sort(*listed, {}, [](const Listed& each) {
    return std::tuple(each.summary ? each.summary->sequence : -1, each.step);
  });
  mark_abandoned(root_, *listed);
  return std::move(*listed);
}

std::optional<std::vector<Listed>> Catalog::try_to_list(std::set<std::string>& suspects) {
  std::vector<std::string> names = names_in(root_);
  std::ranges::sort(names);
  std::erase_if(known_,
                [&](const auto& each) { return !std::ranges::binary_search(names, each.first); });

  std::vector<Listed> listed;
  for (const std::string& name : names) {
    const bool replaced = name.ends_with(replaced_suffix);
    const std::string stem = name.substr(0, name.size() - (replaced ? replaced_suffix.size() : 0));
    const auto step = step_named(stem);
    if (!step || (replaced && std::ranges::binary_search(names, stem))) continue;
    std::optional<FileStatus> manifest;
    std::ignore = attempt([&] { manifest = status_of(root_ / name / manifest_name); });
    if (const auto known = known_.find(name);
        known != known_.end() && known->second.first == manifest) {
      listed.push_back(known->second.second);
      continue;
    }

    Listed found{*step, root_ / name};
    std::optional<File> folder;
    try {
      folder.emplace(found.folder, O_RDONLY | O_DIRECTORY);
    } catch (const Error& error) {
      const int code = error.system_code();
      if (code != ENOENT && code != ENOTDIR && code != ELOOP) throw;
      const auto type = type_of(found.folder);
      using enum std::filesystem::file_type;
      if (type == not_found || type == directory) return std::nullopt;
      continue;  // a file, or a link to nowhere
    }
    try {
      found.summary = std::make_shared<Summary>(summary_in(*folder, *step));
      if (manifest) known_[name] = {*manifest, found};
      listed.push_back(std::move(found));
    } catch (const Error& error) {
      if (error.kind() != Kind::damaged) throw;
      found.damage = error.what();
      if (was_checkpoint(found.folder)) listed.push_back(std::move(found));
      // Some mounts never look in place, so a folder gets this benefit once.
      if (!folder->is_in_place() && suspects.insert(name).second) return std::nullopt;
    }
  }
  return listed;
}

}  // namespace headrace
