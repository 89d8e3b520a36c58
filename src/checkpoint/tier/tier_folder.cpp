#include "checkpoint/tier/tier_folder.h"

#include <algorithm>
#include <array>
#include <cerrno>
#include <charconv>
#include <iomanip>
#include <random>
#include <set>

#include "base/errors.h"
#include "checkpoint/repository/catalog.h"
#include "checkpoint/repository/pins.h"
#include "simd/kernels.h"

namespace headrace {
namespace {

constexpr std::size_t identity_digits = 16;
constexpr std::array<std::string_view, 3> mark_prefixes{"committed-", "copied-", "damaged-"};

std::string hexadecimal(std::uint64_t number) {
  return text(std::hex, std::setfill('0'), std::setw(identity_digits), number);
}

bool is_identity(std::string_view content) {
  return content.size() == identity_digits &&
         content.find_first_not_of("0123456789abcdef") == std::string_view::npos;
}

Path identity_path(const Path& directory) {
  return directory / NameFormat().private_folder() / "identity";
}

// A file that a kill has cut short counts as absent.
std::string identity_of(const Path& directory) try {
  const auto file = storage_for(directory).open(identity_path(directory));
  std::string content = file->read_start(identity_digits + 1);
  return is_identity(content) ? content : std::string();
} catch (const Error& error) {
  if (error.system_code() != ENOENT) throw;
  return {};
}

NodeStep part_on_node(const Path& folder, const StepInfo& listed) {
  const Storage& storage = storage_for(folder);
  NodeStep part{listed.folder, listed.step};
  try {
    if (!listed.summary) fail(Kind::damaged, listed.damage);
    const Manifest manifest = parse_files(read_manifest(*open_step(listed.folder)));
    const std::vector<std::string> names = storage.list(listed.folder);
    const std::set<std::string_view> present(names.begin(), names.end());
    for (const FileRecord& file : manifest.files)
      part.has_file.push_back(present.contains(file.name) ? 1 : 0);
    const auto has = [&](StepMark mark) {
      return storage.exists(mark_path(folder, mark, manifest.summary.sequence));
    };
    part.committed = has(StepMark::committed);
    part.copied = has(StepMark::copied);
    part.damaged = has(StepMark::damaged);
    part.pinned = has_pin(listed.folder);
    part.summary = to_text({manifest.summary, {}, {}});
  } catch (const Error& error) {
    if (error.kind() != Kind::damaged && error.system_code() != ENOENT) throw;
    part.damage = error.what();
  }
  return part;
}

}  // namespace

std::string random_name() {
  std::random_device source;
  return hexadecimal((std::uint64_t{source()} << 32) | source());
}

DirectoryKey DirectoryKey::of(const Path& directory) {
  constexpr std::size_t longest_name = 64;
  const CachedLookups scope;
  storage_for(directory).refuse_dangling_link(directory);
  const Path resolved = storage_for(directory).resolve(directory);
  const std::string& path = resolved.native();
  return {text(resolved.filename().native().substr(0, longest_name), "-",
               hexadecimal(simd::kernels().checksum(path.data(), path.size()))),
          identity_of(directory)};
}

void DirectoryKey::store_in(const Path& directory) const {
  const auto scope = CachedLookups::from_now();
  if (!identity_of(directory).empty()) return;
  const Storage& storage = storage_for(directory);
  const Path path = identity_path(directory);
  storage.remove(path);
  storage.write_file(path, identity);
  storage.sync_folder(path.parent_path());
}

std::vector<Path> DirectoryKey::folders_in(const Path& local) const {
  return identity.empty() ? earlier_folders_in(local) : std::vector{local / name / identity};
}

std::vector<Path> DirectoryKey::earlier_folders_in(const Path& local) const {
  const Storage& storage = storage_for(local);
  const auto is_step = [](const std::string& each) {
    return NameFormat().step_named(each).has_value();
  };
  std::vector<Path> folders;
  for (const std::string& each : storage.list(local / name)) {
    const Path folder = local / name / each;
    if (is_identity(each) && each != identity && std::ranges::any_of(storage.list(folder), is_step))
      folders.push_back(folder);
  }
  return folders;
}

Path mark_path(const Path& folder, StepMark mark, std::int64_t sequence) {
  return folder / NameFormat().private_folder() /
         text(mark_prefixes.at(static_cast<std::size_t>(mark)), sequence);
}

std::int64_t marked_sequence(std::string_view name) {
  std::int64_t sequence = 0;
  for (const std::string_view prefix : mark_prefixes) {
    if (name.starts_with(prefix))
      std::ignore =
          std::from_chars(name.data() + prefix.size(), name.data() + name.size(), sequence);
  }
  return sequence;
}

std::vector<NodeStep> steps_on_node(const std::vector<Path>& folders) {
  std::vector<NodeStep> parts;
  for (const Path& folder : folders) {
    for (const StepInfo& listed : Catalog(folder, NameFormat()).list()) {
      NodeStep part = part_on_node(folder, listed);
      // A step that the writer has just removed is not damaged.
      if (part.damage.empty() || storage_for(folder).exists(listed.folder))
        parts.push_back(std::move(part));
    }
  }
  return parts;
}

}  // namespace headrace
