#include "checkpoint/repository/repository.h"

#include <algorithm>
#include <set>
#include <string>
#include <utility>

#include "base/errors.h"
#include "checkpoint/format/metadata_file.h"
#include "checkpoint/repository/aliases.h"
#include "checkpoint/repository/lineage.h"
#include "checkpoint/repository/pins.h"
#include "trace/timeline.h"

namespace headrace {

Repository::Repository(const Path& root, NameFormat names, RetentionPolicy retention)
    : storage_(storage_for(root)),
      root_(root),
      names_(names),
      retention_(std::move(retention)),
      history_(root, retention_.overwrite),
      catalog_(root, names) {}

void Repository::continue_from(const Path& folder) {
  const CachedLookups scope;
  // A stock checkpoint has no manifest, and only its directory gives it a place in a history.
  History history;
  if (has_our_manifest(folder)) {
    history = history_of(summary_of(folder));
  } else {
    for (const StepInfo& each : Catalog(folder.parent_path(), names_).list()) {
      if (each.folder == folder && each.summary) history = history_of(*each.summary);
    }
  }
  // This clears the step's deletion mark, so that the step that the job resumes from is kept even
  // if a kill left it without an alias.
  if (!history.empty()) Aliases(folder.parent_path()).unmark(history.back().step);
  history_.restored({std::move(history), newest_sequence(list())});
}

void Repository::warn_if_locked() {
  const auto scope = CachedLookups::of_any_age();  // The restore has just listed the directory.
  if (!storage_.is_locked(root_ / names_.private_folder())) return;
  warnings_.add_once("lock", text("another writer holds ", root_.native(),
                                  ". If that is an earlier job that has not ended, end it, since "
                                  "this one cannot save there until then"));
}

void Repository::lock() {
  if (!folders_) {
    folders_.emplace(root_, names_);
  } else if (has_lost_lock() && folders_->lock().renew()) {
    warnings_.add_once("gone", text(root_.native(),
                                    " was moved or deleted while this job held it; "
                                    "the job has made it again, without the earlier steps"));
  }
}

void Repository::check_save(std::int64_t step, const CommitOptions& options) {
  // The caller waits for this, so in an object store it makes no request once the lock is held.
  const auto scope = CachedLookups::of_any_age();
  const bool was_locked = folders_.has_value();
  lock();
  const auto refusal = attempt([&] {
    folders_->check_target(step);
    for (const Path& name : options.aliases.names) Aliases(root_).check_name(name);
    if (history_.needs_parent_check() || step <= last_step_ || storage_.status(path_of(step))) {
      history_.check_save(step, catalog_.list());
    }
    last_step_ = step;
  });
  if (refusal && !was_locked) unlock();
  if (refusal) std::rethrow_exception(refusal);
}

StepMetadata Repository::commit(const Path& temporary, Manifest manifest,
                                const CommitOptions& options) {
  const timeline::Span span("commit");
  const auto scope = CachedLookups::of_any_age();
  StepMetadata& head = manifest.summary;
  folders_->check_target(head.step);
  place(head, catalog_.list());

  std::set<Path> changed;
  for (const auto& [name, content] : options.unlisted_files) {
    storage_.make_folders(*changed.insert((temporary / name).parent_path()).first);
    storage_.write_file(temporary / name, content);
  }
  if (const auto metadata = extract_metadata_file(manifest))
    storage_.write_file(temporary / metadata_file_name, *metadata);
  changed.erase(temporary);
  for (const Path& folder : changed) storage_.sync_folder(folder);

  const std::string content = to_text(manifest);
  if (!options.aliases.names.empty()) Aliases(root_).mark(head.step);
  publish(temporary, head.step, content);
  history_.committed(head);
  return head;
}

void Repository::place(StepMetadata& head, const std::vector<StepInfo>& listed) {
  history_.assign_history(head, listed);
  if (!head.nan.empty()) guard_last_good(head, listed);
}

void Repository::publish(const Path& temporary, std::int64_t step, std::string_view manifest) {
  const auto scope = CachedLookups::of_any_age();
  if (storage_.exists(path_of(step)) && is_pinned(step))
    storage_.write_file(temporary / pin_name, {});
  storage_.write_file(temporary / manifest_name, manifest);
  storage_.sync_folder(temporary);
  catalog_.forget(step);
  folders_->commit(temporary, step);
}

std::vector<std::int64_t> Repository::expiring_with(std::int64_t step, const Metrics& metrics,
                                                    const CommitOptions& options) {
  const History parent = history_.parent();
  const auto& keep = retention_.keep;
  if (parent.empty() || !keep || keep->last > (retention_.limits_all_folders ? 2 : 1)) return {};

  std::vector<StepInfo> listed = catalog_.list();
  const auto head =
      std::make_shared<const StepMetadata>(StepMetadata{.step = step,
                                                        .sequence = newest_sequence(listed) + 1,
                                                        .metrics = metrics,
                                                        .branch = parent.back().branch,
                                                        .continues = parent});
  std::erase_if(listed, [&](const StepInfo& each) { return each.step == step; });
  listed.push_back({step, path_of(step), head});
  PendingWarnings ignored;  // The commit gives them.
  auto expiring = retention_.expired(listed, *head, options.protected_step, ignored);
  std::erase_if(expiring, [&](std::int64_t each) { return has_pin(path_of(each)); });
  return expiring;
}

// Warns that the parameters of `head` have NaN, and throws if it would replace the last step
// without any.
void Repository::guard_last_good(const StepMetadata& head, const std::vector<StepInfo>& listed) {
  const StepInfo* good = last_good(listed, head);
  const std::string finding = text("at step ", head.step, ", ", head.nan, " holds NaN");
  if (good != nullptr && good->step == head.step) {
    fail(Kind::invalid, finding, ", so the save will not replace ", good->folder.native(),
         ", the last checkpoint without any; restore that, or save under another step");
  }
  warnings_.add_once("nan", good == nullptr ? finding
                                            : text(finding, "; step ", good->step,
                                                   " is the last checkpoint without any, and "
                                                   "stays until a newer one has none"));
}

void Repository::apply_aliases_and_retention(const StepMetadata& head,
                                             const CommitOptions& options) {
  const auto scope = CachedLookups::of_any_age();
  if (!options.aliases.names.empty()) {
    Aliases(root_).update(options.aliases, path_of(head.step), *folders_);
    remove_steps_without_aliases();
  }
  const std::vector<StepInfo> listed = catalog_.list_again();
  record_rollback(head, listed);
  if (!retention_.keep) return;
  const timeline::Span span("retention");
  for (const std::int64_t step :
       retention_.expired(listed, head, options.protected_step, warnings_)) {
    // If the step cannot be removed now, the next commit tries again.
    expire(step);
  }
}

// Only now is the pin looked for: a store charges for each request, and a network mount remembers
// that a name was missing.
bool Repository::expire(std::int64_t step) {
  const auto scope = CachedLookups::of_any_age();
  return !is_pinned(step) && folders_->remove_if_possible(step);
}

// Any process may pin, so even the writer has to ask the store.
bool Repository::is_pinned(std::int64_t step) const {
  const auto scope = CachedLookups::from_now();
  return has_pin(path_of(step));
}

// If the commit of `head` began a rollback, this stores that fact: see `rollback_name`.
void Repository::record_rollback(const StepMetadata& head, const std::vector<StepInfo>& listed) {
  const Path record = root_ / names_.private_folder() / rollback_name;
  // A copy from a local tier may have skipped the branch's first commit.
  const bool begins_branch =
      std::exchange(last_branch_, head.branch) != head.branch && !head.continues.empty();
  const bool abandons = std::ranges::any_of(listed, [&](const StepInfo& each) {
    return each.abandoned && run_of(*each.summary) == run_of(head);
  });
  // An older record is always replaced, because the run may since have resumed from a checkpoint
  // that it lists as abandoned.
  if (!begins_branch || !(abandons || storage_.exists(record))) return;

  StepMetadata summary = head;
  summary.metrics.clear();
  const Path draft = text(record.native(), ".new");
  storage_.remove(draft);
  storage_.write_file(draft, to_text({summary, {}, {}}));
  storage_.rename(draft, record);
  storage_.sync_folder(record.parent_path());
}

// A step that has to stay for now keeps its mark, so each later commit looks at it again.
void Repository::remove_steps_without_aliases() {
  const Aliases aliases(root_);
  const std::vector<StepInfo> listed = catalog_.list();
  const StepMetadata* head = listed.empty() ? nullptr : listed.back().summary.get();
  const StepInfo* good = head != nullptr && !head->nan.empty() ? last_good(listed, *head) : nullptr;
  for (const std::int64_t step : aliases.marked()) {
    const bool is_garbage = aliases.takes_aliases(step) && !aliases.has_alias(step);
    if (is_garbage && good != nullptr && good->step == step) continue;
    if (!is_garbage || expire(step)) aliases.unmark(step);
  }
}

template <typename Work>
void Repository::with_lock(const Work& work) {
  const CachedLookups scope;
  const bool was_locked = folders_.has_value();
  lock();
  const auto failure = attempt([&] {
    work();
    collect_garbage();
  });
  if (!was_locked) unlock();
  if (failure) std::rethrow_exception(failure);
}

void Repository::remove(std::int64_t step) {
  if (std::ranges::count(list(), step, &StepInfo::step) == 0) fail_for_missing(root_, step);
  with_lock([&] { remove_pin(folders_->remove(step)); });
}

std::optional<StepInfo> Repository::find(std::int64_t step) const {
  const CachedLookups scope;
  for (const NameFormat names : {names_, NameFormat(DirectoryFormat::hugging_face)}) {
    for (StepInfo& each : Catalog(root_, names).list()) {
      if (each.step == step) return std::move(each);
    }
  }
  return std::nullopt;
}

void Repository::pin(std::int64_t step) const {
  const auto found = find(step);
  if (!found || !add_pin(found->folder)) fail_for_missing(root_, step);
}

void Repository::unpin(std::int64_t step) const {
  if (const auto found = find(step)) remove_pin(found->folder);
}

void Repository::update_aliases(const AliasUpdate& update, const Path& target) {
  const Aliases aliases(root_);
  for (const Path& name : update.names) aliases.check_name(name);
  with_lock([&] {
    aliases.update(update, target, *folders_);
    remove_steps_without_aliases();
  });
}

void fail_for_missing(const Path& root, std::int64_t step) {
  fail(Kind::invalid, root.native(), " has no checkpoint of step ", step,
       "; `headrace ls` lists the steps that it has");
}

}  // namespace headrace
