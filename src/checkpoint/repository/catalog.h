// What a directory holds. Any number of readers may look while a writer changes it.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "checkpoint/manifest.h"
#include "headrace/error.h"
#include "storage/posix_file.h"

namespace headrace {

// The folder, within a directory, where its writer keeps the lock and unfinished work.
inline constexpr const char* private_folder = ".headrace";
// A file there with the summary of the latest commit that abandoned others. It keeps them
// abandoned if that commit is later damaged or deleted.
inline constexpr const char* rollback_name = "rollback";

// Where a file system cannot exchange two names, a step's old folder waits under this suffix while
// the new one takes its place.
inline constexpr std::string_view replaced_suffix = ".replaced";

std::string folder_name(std::int64_t step);
// The inverse, for exactly those names.
std::optional<std::int64_t> step_named(std::string_view name);

// The manifest's text. A missing or oversized one is damage.
std::string read_manifest(const File& folder);
// These blame the folder or its manifest for a failure.
File open_folder(const Path& path);
Manifest manifest_in(const File& folder);
Summary summary_of(const Path& folder);

// Whether the file is safetensors and we wrote it.
bool is_our_safetensors(const Path& path);
// Tells a damaged checkpoint from a folder of the user's that happens to have such a name.
bool was_checkpoint(const Path& folder);
// For a folder of any name, where another program's manifest.json is to be expected: whether it has
// one that starts as ours do, and whether it shows any other sign of being a checkpoint.
bool has_our_manifest(const Path& folder);
bool looks_like_checkpoint(const Path& folder);

// Throws `error` again, naming the file. What shows that stored bytes are lost becomes damage; a
// lack of permission or of descriptors does not, since it is no reason to take an older checkpoint.
[[noreturn]] void blame(const Path& file, const Error& error);

struct Listed {
  std::int64_t step = 0;
  Path folder;
  std::shared_ptr<const Summary> summary{};  // null if the manifest is damaged
  std::string damage{};
  bool abandoned = false;  // a rollback has left it behind
};

// The sequence of the newest commit among these, or 0 if there is none.
std::int64_t newest_sequence(const std::vector<Listed>& listed);

// Sets `abandoned` on checkpoints that lie in `directory`, under any names.
void mark_abandoned(const Path& directory, std::vector<Listed>& listed);

class Catalog {
 public:
  explicit Catalog(Path root) : root_(std::move(root)) {}

  // Oldest commit first, after those whose manifest is damaged. A manifest is read again only if it
  // has changed.
  std::vector<Listed> list();
  // Call when a step's folder has been replaced.
  void forget(std::int64_t step) { known_.erase(folder_name(step)); }

 private:
  // None if a folder moved meanwhile, so that its successor may have been missed.
  std::optional<std::vector<Listed>> try_to_list(std::set<std::string>& suspects);

  Path root_;
  std::map<std::string, std::pair<FileStatus, Listed>> known_;
};

}  // namespace headrace
