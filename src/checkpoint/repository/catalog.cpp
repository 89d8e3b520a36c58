#include "checkpoint/repository/catalog.h"

#include <algorithm>
#include <cerrno>
#include <ranges>
#include <string_view>
#include <tuple>
#include <unordered_set>

#include "base/errors.h"
#include "checkpoint/repository/lineage.h"
#include "storage/url.h"

namespace headrace {
namespace {

// The stock Trainer writes in place, and its state last. That is JSON whose only unindented brace
// ends it. It may hold NaN, which a parser would refuse.
bool is_finished_stock_step(const Path& folder) {
  std::string state;
  probe([&] {
    const auto file = storage_for(folder).open(folder / trainer_state_name);
    state = file->read_start(file->size().value_or(0));
  });
  state.erase(state.find_last_not_of(" \r\n") + 1);
  return state.ends_with("\n}") || (state.ends_with('}') && state.find('\n') == std::string::npos);
}

// A stock checkpoint records no history, so each of our commits records the positions of the stock
// checkpoints that it saw. One that our newest commit has not seen continues that commit, if it has
// a higher step and was written later. Any other is ordered by step, like our own checkpoints that
// record no history.
void place_stock_steps(std::vector<StepInfo>& listed) {
  if (std::ranges::none_of(listed, &StepInfo::is_stock)) return;
  StepMetadata newest;
  for (const StepInfo& each : listed) {
    if (each.summary && newest.id() < each.summary->id()) newest = *each.summary;
  }
  for (StepInfo& each : listed) {
    if (!each.is_stock || !is_finished_stock_step(each.folder)) continue;
    const auto known = std::ranges::find(newest.stock, each.step, &CheckpointId::step);
    const auto state = storage_for(each.folder).status(each.folder / trainer_state_name);
    CheckpointId id{1, each.step, 0};
    if (known != newest.stock.end()) {
      id = *known;
    } else if (newest.branch != 0 && each.step > newest.step && state &&
               state->modified / 1000 > newest.sequence) {
      id = {newest.sequence + 1, each.step, newest.sequence + 1};
    }
    each.summary = std::make_shared<StepMetadata>(
        StepMetadata{.step = id.step,
                     .sequence = id.sequence,
                     .branch = id.branch,
                     .continues = id.branch == 0 ? History() : history_of(newest)});
  }
}

}  // namespace

StepMetadata Catalog::summary_in(const Folder& folder, std::int64_t step) const try {
  StepMetadata summary = parse_summary(read_manifest(folder));
  if (summary.step != step && !names_.owns_whole_folders()) {
    fail(Kind::damaged, "it records step ", summary.step, ", but the folder is named ",
         folder.path().filename().native(), "; rename the folder to ",
         names_.folder_name(summary.step));
  }
  return summary;
} catch (const Error& error) {
  rethrow_with_path(folder.path() / manifest_name, error);
}

std::int64_t newest_sequence(const std::vector<StepInfo>& listed) {
  return listed.empty() || !listed.back().summary ? 0 : listed.back().summary->sequence;
}

void mark_abandoned(const Path& directory, std::vector<StepInfo>& listed) {
  const Storage& storage = storage_for(directory);
  const CachedLookups scope;
  Heads heads;
  // In this order, a run's head is usually the first of its steps, and the only one to be copied.
  for (const StepInfo& each : listed | std::views::reverse) {
    if (each.summary) heads.add(*each.summary);
  }
  for (const DirectoryFormat format : {DirectoryFormat::steps, DirectoryFormat::hugging_face}) {
    // Without the record, the checkpoints themselves still show the rollback.
    probe([&] {
      const Path record = directory / NameFormat(format).private_folder() / rollback_name;
      if (!storage.status(record)) return;
      heads.add(parse_summary(storage.open(record)->read_start(2 << 20)));
    });
  }
  for (StepInfo& each : listed) each.abandoned = each.summary && heads.abandons(*each.summary);
}

std::vector<StepInfo> Catalog::list_steps(bool checks_known) {
  std::optional<std::vector<StepInfo>> listed;
  std::set<std::string> suspects;
  const CachedLookups scope;
  // A store's listing and its head are separate requests. If a commit and its retention come
  // between the two, they agree on no step, which must not be taken for a first run.
  for (int tries = is_url(root_) ? 2 : 1;; CachedLookups::renew()) {
    listed = try_to_list(checks_known, suspects);
    if (listed && (!listed->empty() || --tries == 0)) break;
  }
  place_stock_steps(*listed);
  // The keys are sorted apart from the steps, which are slow to move.
  std::vector<std::tuple<std::int64_t, std::int64_t, StepInfo*>> order;
  order.reserve(listed->size());
  for (StepInfo& each : *listed)
    order.emplace_back(each.summary ? each.summary->sequence : -1, each.step, &each);
  std::ranges::sort(order);
  std::vector<StepInfo> sorted;
  sorted.reserve(order.size());
  for (const auto& [sequence, step, each] : order) sorted.push_back(std::move(*each));
  mark_abandoned(root_, sorted);
  return sorted;
}

void Catalog::prefetch_manifests(const std::vector<std::string>& names, bool checks_known) const {
  // The private folder's listing tells whether there is a record of a rollback.
  std::vector<Path> manifests{root_ / names_.private_folder() / ""};
  for (const std::string& name : names) {
    if (names_.step_named(name) && (checks_known || !known_.contains(name)))
      manifests.push_back(root_ / name / manifest_name);
  }
  storage_for(root_).prefetch(manifests);
}

std::optional<std::vector<StepInfo>> Catalog::try_to_list(bool checks_known,
                                                          std::set<std::string>& suspects) {
  const Storage& storage = storage_for(root_);
  const std::vector<std::string> names = storage.list(root_);
  const std::unordered_set<std::string_view> present(names.begin(), names.end(), names.size());
  std::erase_if(known_, [&](const auto& each) { return !present.contains(each.first); });

  if (is_url(root_)) prefetch_manifests(names, checks_known);

  std::vector<StepInfo> listed;
  listed.reserve(names.size());
  for (const std::string& name : names) {
    const std::string_view stem = name_stood_for(name);
    const auto step = names_.step_named(stem);
    if (!step || (stem != name && (present.contains(stem) || is_unfinished_upload(root_ / name))))
      continue;
    std::optional<FileStatus> manifest;
    if (const auto known = known_.find(name); known != known_.end()) {
      if (checks_known) probe([&] { manifest = storage.status(known->second.manifest); });
      if (!checks_known || known->second.status == manifest) {
        listed.push_back(known->second.info);
        continue;
      }
      known_.erase(known);
    } else {
      probe([&] { manifest = storage.status(root_ / name / manifest_name); });
    }

    StepInfo found{*step, root_ / name};
    std::unique_ptr<Folder> folder;
    try {
      folder = storage.open_folder(found.folder);
    } catch (const Error& error) {
      const int code = error.system_code();
      if (code != ENOENT && code != ENOTDIR && code != ELOOP) throw;
      const auto type = storage.type(found.folder);
      using enum FileType;
      if (type == not_found || type == directory) return std::nullopt;
      continue;  // This is a file or a broken link.
    }
    try {
      found.summary = std::make_shared<StepMetadata>(summary_in(*folder, *step));
      if (manifest) known_[name] = {found.folder / manifest_name, *manifest, found};
      listed.push_back(std::move(found));
    } catch (const Error& error) {
      if (error.kind() != Kind::damaged) throw;
      found.damage = error.what();
      found.is_stock = !was_checkpoint(found.folder);
      if (!found.is_stock || names_.owns_whole_folders()) listed.push_back(std::move(found));
      // A folder that seems to be moving causes only one more listing, because on some mounts it
      // always seems so.
      if (!folder->is_in_place() && suspects.insert(name).second) return std::nullopt;
    }
  }
  return listed;
}

}  // namespace headrace
