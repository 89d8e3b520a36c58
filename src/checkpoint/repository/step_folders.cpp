#include "checkpoint/repository/step_folders.h"

#include <algorithm>
#include <cerrno>
#include <exception>
#include <random>
#include <string>
#include <tuple>

#include "base/errors.h"
#include "checkpoint/repository/pins.h"
#include "checkpoint/repository/step_reading.h"
#include "checkpoint/repository/unlisted.h"
#include "storage/mount.h"

namespace headrace {
namespace {

// These start the names of the temporary folders. All that is in a saving or a discarded one is
// ours to delete, but a removing one may also hold the user's files.
constexpr std::string_view saving_prefix = "saving";
constexpr std::string_view discarded_prefix = "discarded-";
constexpr std::string_view removing_prefix = "removing-";

// Returns the files in an order in which to delete them, so that after a kill the rest can still be
// told from the user's.
std::vector<std::string> our_files_in(const Storage& storage, const Path& folder) {
  std::vector<std::string> names;
  std::string manifest;
  try {
    manifest = read_manifest(*storage.open_folder(folder));
    for (const FileRecord& file : parse_files(manifest).files) names.push_back(file.name);
    names.emplace_back(manifest_name);
    return names;
  } catch (const Error& error) {
    if (error.kind() == Kind::storage && error.system_code() != ENOENT) throw;
  }
  for (const std::string& name : storage.list(folder)) {
    if (is_our_safetensors(folder / name)) names.push_back(name);
  }
  if (!names.empty() || manifest.starts_with(manifest_prefix))
    names.emplace(names.begin(), manifest_name);
  return names;
}

// Runs `step`. If that throws, it tries to go back, so that a failed save is not a visible one.
template <typename Step, typename Undo>
void or_undo(const Step& step, const Undo& undo) {
  try {
    step();
  } catch (...) {
    // A failed undo is ignored, because both states are consistent and the first failure is the
    // cause.
    std::ignore = attempt(undo);
    throw;
  }
}

}  // namespace

StepFolders::StepFolders(const Path& root, NameFormat names)
    : storage_(storage_for(root)),
      root_(root),
      names_(names),
      private_(root / names.private_folder()),
      lock_(storage_.lock(private_)) {
  const CachedLookups scope;
  finish_replacements();
}

Path StepFolders::unused_path(const Path& path) const {
  Path candidate = path;
  for (int n = 1; storage_.exists(candidate); ++n) candidate = text(path.native(), ".", n);
  return candidate;
}

Path StepFolders::removal_path(std::int64_t step) const {
  const std::string_view prefix = names_.owns_whole_folders() ? discarded_prefix : removing_prefix;
  return unused_path(private_ / text(prefix, names_.folder_name(step)));
}

bool StepFolders::is_step(const Path& folder) const {
  return names_.owns_whole_folders() || was_checkpoint(folder);
}

void StepFolders::check_target(std::int64_t step) const {
  lock_->refuse_replaced();
  const Path target = folder_of(step);
  if (storage_.type(target) == FileType::directory && !is_step(target) && is_foreign_step(target)) {
    fail(Kind::invalid, target.native(),
         " holds another tool's checkpoint, which headrace never "
         "writes into; move it away, or save to another directory");
  }
}

void StepFolders::refuse_without_lock() const {
  lock_->refuse_replaced();
  if (lock_->is_held()) return;
  throw Error(Kind::storage,
              text(private_.native(),
                   " was moved or deleted while this job was writing there; "
                   "the next save will make it again"),
              ENOENT);
}

Path StepFolders::begin(std::int64_t step) {
  const auto scope = CachedLookups::of_any_age();
  // This frees what a killed job left. A failure must not stop the save, and the call after the
  // save will report it.
  std::ignore = attempt([this] { collect_garbage(); });
  std::random_device source;
  Path folder = private_ / text(saving_prefix, "-", names_.folder_name(step), "-", std::hex,
                                source(), source());
  try {
    storage_.make_draft(folder, folder_of(step));
  } catch (const Error& error) {
    // The name is unique, so EEXIST means that NFS has sent the request twice.
    if (error.system_code() != EEXIST) throw;
  }
  return folder;
}

void StepFolders::commit(const Path& temporary, std::int64_t step) {
  refuse_without_lock();
  check_target(step);
  const Path target = folder_of(step);
  const FileType type = storage_.type(target);
  if (type == FileType::directory || (type == FileType::symlink && names_.owns_whole_folders())) {
    return replace(temporary, step);
  }
  if (type != FileType::not_found) fail_on(target, "replace the link or file", EEXIST);
  storage_.rename(temporary, target);
  or_undo([&] { storage_.sync_folder(root_); }, [&] { storage_.rename(target, temporary); });
}

void StepFolders::replace(const Path& temporary, std::int64_t step) {
  // The new folder first moves to a removal name. After the exchange the old step has that name,
  // and `collect_garbage` deletes it.
  const Path ours = removal_path(step);
  storage_.rename(temporary, ours);
  storage_.sync_folder(private_);

  const Path target = folder_of(step);
  const auto sync = [&] { storage_.sync_folder(root_); };
  if (storage_.exchange(ours, target)) {
    return or_undo(sync, [&] { std::ignore = storage_.exchange(ours, target); });
  }
  const Path aside =
      is_step(target) ? Path(text(target.native(), replaced_suffix)) : removal_path(step);
  storage_.rename(target, aside);
  const auto put_in_place = [&] {
    storage_.rename(ours, target);
    or_undo(sync, [&] { storage_.rename(target, ours); });
  };
  or_undo(put_in_place, [&] { storage_.rename(aside, target); });
}

void StepFolders::finish_replacements() {
  for (const std::string& name : storage_.list(root_)) {
    const std::string_view stem = name_stood_for(name);
    if (stem == name) continue;
    const auto step = names_.step_named(stem);
    if (!step || storage_.type(root_ / name) != FileType::directory || !is_step(root_ / name))
      continue;
    const Path target = folder_of(*step);
    // Of two uploads of one step, either may be the later.
    if (!name.ends_with(replaced_suffix) &&
        (storage_.exists(target) || is_unfinished_upload(root_ / name))) {
      continue;
    }
    storage_.rename(root_ / name, storage_.exists(target) ? removal_path(*step) : target);
  }
}

Path StepFolders::remove(std::int64_t step) {
  refuse_without_lock();
  const Path folder = folder_of(step);
  if (storage_.type(folder) != FileType::directory)
    fail_on(folder, "delete through the link", ENOTDIR);
  // Any step-N.replaced is resolved first, or a later call would rename it back to the step that is
  // removed here.
  finish_replacements();
  Path removed = removal_path(step);
  storage_.rename(folder, removed);
  return removed;
}

bool StepFolders::remove_if_possible(std::int64_t step) try {
  if (storage_.type(folder_of(step)) != FileType::directory) return false;
  remove(step);
  return true;
} catch (const Error& error) {
  if (error.system_code() != EBUSY) throw;
  return false;
}

void StepFolders::discard(const Path& folder) {
  storage_.rename(folder,
                  unused_path(private_ / text(discarded_prefix, folder.filename().native())));
}

void StepFolders::collect_garbage() {
  // Without the lock, the temporary folders may belong to another writer.
  if (!lock_->is_held()) return;
  const CachedLookups scope;
  finish_replacements();
  std::exception_ptr first_failure;
  for (const std::string& name : storage_.list(private_)) {
    // On a mount without locks, the writer of a saving folder may be alive. Renamed first, the
    // folder cannot be committed with only some of its files.
    if (!name.starts_with(saving_prefix) || storage_.type(private_ / name) != FileType::directory)
      continue;
    const auto failure = attempt([&] { discard(private_ / name); });
    if (!first_failure) first_failure = failure;
  }
  for (const std::string& name : storage_.list(private_)) {
    const Path folder = private_ / name;
    const bool is_removed = name.starts_with(removing_prefix);
    if (!is_removed && !name.starts_with(discarded_prefix)) continue;
    const auto failure = attempt([&] {
      // Without this sync, a power cut could bring the step back without its files.
      storage_.sync_folder(root_);
      const auto step =
          names_.step_named(name.substr(0, name.find('.')).substr(name.find('-') + 1));
      if (step && put_back_if_pinned(folder, *step)) return;
      if (!is_removed) {
        storage_.remove_tree(folder);
        return;
      }
      if (step && storage_.type(folder) == FileType::directory) delete_files(folder, *step);
    });
    if (!first_failure) first_failure = failure;
  }
  if (first_failure) std::rethrow_exception(first_failure);
}

// Another process may have pinned the step just as retention took it. If the step is in place, this
// folder is only a version that was replaced. Its pin then goes before any of its files do, so a
// folder that is partly deleted never comes back.
bool StepFolders::put_back_if_pinned(const Path& folder, std::int64_t step) {
  const auto scope = CachedLookups::from_now();
  if (!has_pin(folder)) return false;
  if (storage_.exists(folder_of(step))) {
    remove_pin(folder);
    return false;
  }
  storage_.rename(folder, folder_of(step));
  storage_.sync_folder(root_);
  return true;
}

void StepFolders::delete_files(const Path& folder, std::int64_t step) {
  // The manifest has to stay for as long as it is needed to tell our files from the user's.
  if (!storage_.remove_files(folder, our_files_in(storage_, folder))) return;
  for (const std::string& name : storage_.list(folder)) {
    if (is_deleted_but_open(name)) storage_.remove(folder / name);
  }
  const std::vector<std::string> left = storage_.list(folder);
  if (std::ranges::all_of(left, is_deleted_but_open)) {
    storage_.remove(folder);
    return;
  }

  // The rest is the user's. It goes back in one rename if it can, so a kill leaves no empty step.
  const Path home = folder_of(step);
  if (!storage_.exists(home)) {
    storage_.sync_folder(folder);
    storage_.rename(folder, home);
    return storage_.sync_folder(root_);
  }
  for (const std::string& name : left) {
    if (!is_deleted_but_open(name)) storage_.rename(folder / name, unused_path(home / name));
  }
  storage_.sync_folder(home);
  storage_.remove(folder);
}

}  // namespace headrace
