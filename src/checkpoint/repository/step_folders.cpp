#include "checkpoint/repository/step_folders.h"

#include <fcntl.h>

#include <algorithm>
#include <cerrno>
#include <exception>
#include <random>
#include <string>
#include <tuple>

#include "checkpoint/repository/lineage.h"
#include "checkpoint/repository/unlisted.h"
#include "core/fail.h"
#include "storage/mount.h"

namespace headrace {
namespace {

using std::filesystem::file_type;

// In the workshop, all in a saving or discarded folder is ours. A removing one may also hold the
// user's files.
constexpr std::string_view saving_prefix = "saving-";
constexpr std::string_view discarded_prefix = "discarded-";
constexpr std::string_view removing_prefix = "removing-";

bool is_taken(const Path& path) { return type_of(path) != file_type::not_found; }

Path first_free(const Path& path) {
  Path candidate = path;
  for (int n = 1; is_taken(candidate); ++n) candidate = text(path.native(), ".", n);
  return candidate;
}

// Gives a mount's refusal to rename a folder its cause.
template <typename Rename>
void explain_rename(const Path& root, const Rename& rename) try {
  rename();
} catch (const Error& error) {
  const int code = error.system_code();
  if (!is_unsupported(code) && code != EXDEV) throw;
  throw Error(Kind::storage,
              text(describe_mount(root),
                   " cannot rename a folder, which is how a checkpoint is "
                   "committed; save to a local disk, NFS or Lustre (",
                   error.what(), ")"),
              code);
}

// In an order in which to delete them, so that after a kill the rest can still be told apart.
std::vector<std::string> our_files_in(const Path& folder) {
  std::vector<std::string> names;
  std::string manifest;
  try {
    manifest = read_manifest(File(folder, O_RDONLY | O_DIRECTORY));
    for (const FileRecord& file : parse_manifest(manifest).files) names.push_back(file.name);
    names.emplace_back(manifest_name);
    return names;
  } catch (const Error& error) {
    if (error.kind() == Kind::storage && error.system_code() != ENOENT) throw;
  }
  for (const std::string& name : names_in(folder)) {
    if (is_our_safetensors(folder / name)) names.push_back(name);
  }
  if (!names.empty() || manifest.starts_with(manifest_prefix))
    names.emplace(names.begin(), manifest_name);
  return names;
}

// Runs `step`; if it throws, tries to go back so that a failed save is not a visible one.
template <typename Step, typename Undo>
void or_undo(const Step& step, const Undo& undo) {
  try {
    step();
  } catch (...) {
    std::ignore = attempt(undo);  // either state is whole, and the first failure is the cause
    throw;
  }
}

}  // namespace

Directory::Directory(const Path& root)
    : root_(root), workshop_(root / private_folder), lock_(root, workshop_), catalog_(root) {
  finish_replacements();
}

Path Directory::vacancy(std::string_view prefix, std::int64_t step) const {
  return first_free(workshop_ / text(prefix, folder_name(step)));
}

void Directory::check_target(std::int64_t step) const {
  lock_.refuse_replaced();
  const Path target = root_ / folder_name(step);
  if (type_of(target) == file_type::directory && is_foreign_step(target)) {
    fail(Kind::invalid, target.native(),
         " holds another tool's checkpoint, which headrace never "
         "writes into; move it away, or save to another directory");
  }
}

void Directory::refuse_without_lock() const {
  lock_.refuse_replaced();
  if (lock_.is_held()) return;
  throw Error(Kind::storage,
              text(workshop_.native(),
                   " was moved or deleted while this job was writing there; "
                   "the next save will make it again"),
              ENOENT);
}

Path Directory::begin(std::int64_t step) {
  // Frees what a killed run left. That must not stop a save, and the sweep after it will report.
  std::ignore = attempt([this] { sweep(); });
  std::random_device source;
  Path folder =
      workshop_ / text(saving_prefix, folder_name(step), "-", std::hex, source(), source());
  try {
    make_folder(folder);
  } catch (const Error& error) {
    if (error.system_code() != EEXIST) throw;  // else NFS has sent our request twice
  }
  return folder;
}

void Directory::commit(const Path& staged, std::int64_t step) {
  refuse_without_lock();
  check_target(step);
  const Path target = root_ / folder_name(step);
  catalog_.forget(step);
  const file_type type = type_of(target);
  if (type == file_type::directory) return explain_rename(root_, [&] { replace(staged, step); });
  if (type != file_type::not_found) fail_on(target, "replace the link or file", EEXIST);
  explain_rename(root_, [&] { rename_path(staged, target); });
  or_undo([&] { sync_folder(root_); }, [&] { rename_path(target, staged); });
}

void Directory::replace(const Path& staged, std::int64_t step) {
  // The old folder will end up under this name, so it must be one that a sweep treats with care.
  const Path ours = vacancy(removing_prefix, step);
  rename_path(staged, ours);
  sync_folder(workshop_);

  const Path target = root_ / folder_name(step);
  if (exchange_paths(ours, target)) {
    return or_undo([&] { sync_folder(root_); }, [&] { exchange_paths(ours, target); });
  }
  const Path aside = was_checkpoint(target) ? Path(text(target.native(), replaced_suffix))
                                            : vacancy(removing_prefix, step);
  rename_path(target, aside);
  const auto put_in_place = [&] {
    rename_path(ours, target);
    or_undo([&] { sync_folder(root_); }, [&] { rename_path(target, ours); });
  };
  or_undo(put_in_place, [&] { rename_path(aside, target); });
}

void Directory::finish_replacements() {
  for (const std::string& name : names_in(root_)) {
    if (!name.ends_with(replaced_suffix)) continue;
    const auto step = step_named(name.substr(0, name.size() - replaced_suffix.size()));
    if (!step || type_of(root_ / name) != file_type::directory) continue;
    if (!was_checkpoint(root_ / name)) continue;
    const Path target = root_ / folder_name(*step);
    rename_path(root_ / name, is_taken(target) ? vacancy(removing_prefix, *step) : target);
  }
}

void Directory::retire(std::int64_t step) {
  refuse_without_lock();
  const Path folder = root_ / folder_name(step);
  if (type_of(folder) != file_type::directory) fail_on(folder, "delete through the link", ENOTDIR);
  finish_replacements();  // or an older copy of this step would come back
  catalog_.forget(step);
  rename_path(folder, vacancy(removing_prefix, step));
}

void Directory::retire_if_possible(std::int64_t step) try {
  if (type_of(root_ / folder_name(step)) == file_type::directory) retire(step);
} catch (const Error& error) {
  if (error.system_code() != EBUSY) throw;  // else the next commit tries again
}

void Directory::sweep() {
  if (!lock_.is_held()) return;  // what is there now may be another writer's
  finish_replacements();
  std::exception_ptr first_failure;
  for (const std::string& name : names_in(workshop_)) {
    const Path folder = workshop_ / name;
    const auto failure = attempt([&] {
      if (type_of(folder) != file_type::directory) return;
      if (name.starts_with(saving_prefix)) {
        // On a mount without locks, its writer may be alive. Renamed first, it cannot be committed
        // with only some of its files.
        const Path discarded =
            workshop_ / text(discarded_prefix, name.substr(saving_prefix.size()));
        rename_path(folder, discarded);
        remove_tree(discarded);
      } else if (name.starts_with(discarded_prefix)) {
        remove_tree(folder);
      } else if (name.starts_with(removing_prefix)) {
        const std::string stem = name.substr(0, name.find('.'));
        if (const auto step = step_named(stem.substr(removing_prefix.size())))
          dismantle(folder, *step);
      }
    });
    if (!first_failure) first_failure = failure;
  }
  if (first_failure) std::rethrow_exception(first_failure);
}

void Directory::dismantle(const Path& folder, std::int64_t step) {
  sync_folder(root_);  // or a power cut could bring the folder back without its files
  for (const std::string& name : our_files_in(folder)) {
    // The manifest has to stay for as long as it is needed to tell our files from the user's.
    if (type_of(folder / name) != file_type::directory && !remove_path(folder / name)) return;
  }
  for (const std::string& name : names_in(folder)) {
    if (is_deleted_but_open(name)) remove_path(folder / name);
  }
  const std::vector<std::string> left = names_in(folder);
  if (std::ranges::all_of(left, is_deleted_but_open)) {
    remove_path(folder);
    return;
  }

  // The rest is the user's. It goes back in one rename if it can, so a kill leaves no empty step.
  const Path home = root_ / folder_name(step);
  if (!is_taken(home)) {
    sync_folder(folder);
    rename_path(folder, home);
    return sync_folder(root_);
  }
  for (const std::string& name : left) {
    if (!is_deleted_but_open(name)) rename_path(folder / name, first_free(home / name));
  }
  sync_folder(home);
  remove_path(folder);
}

void record_rollback(const Path& private_path, const Summary& head,
                     const std::vector<Listed>& listed) {
  // A record that is there already has to follow the run, which may have taken up again what the
  // record abandons.
  const Path record = private_path / rollback_name;
  const bool begins_branch = head.branch == head.sequence && !head.continues.empty();
  const bool abandons = std::ranges::any_of(listed, [&](const Listed& each) {
    return each.abandoned && run_of(*each.summary) == run_of(head);
  });
  if (!begins_branch || !(abandons || status_of(record))) return;

  Summary summary = head;
  summary.metrics.clear();
  const std::string content = to_text({summary, {}, {}});
  File draft(text(record.native(), ".new"), O_WRONLY | O_CREAT | O_TRUNC);
  draft.write(content.data(), content.size(), 0);
  draft.finish();
  rename_path(draft.path(), record);
  sync_folder(private_path);
}

}  // namespace headrace
