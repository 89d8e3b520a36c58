#include "checkpoint/tier/stored_parts.h"

#include <algorithm>
#include <ranges>
#include <set>
#include <utility>

#include "checkpoint/repository/pins.h"
#include "checkpoint/save/part_copy.h"
#include "storage/url.h"

namespace headrace {
namespace {

// The nodes' steps take two copies of a part in turn, so after a skip the right one is further
// back.
constexpr std::size_t searched_steps = 8;
constexpr std::uint64_t copies_between_checks = 16;

bool is_part_file(const FileRecord& file) { return is_same_copy(file, file); }

}  // namespace

void StoredParts::begin(const LocalStep& step, std::vector<StepInfo> stored,
                        RetentionPolicy retention) {
  std::erase_if(stored, [](const StepInfo& each) { return !each.summary; });
  std::set<std::int64_t> recent;
  for (const StepInfo& each : stored | std::views::reverse | std::views::take(searched_steps))
    recent.insert(each.summary->sequence);
  std::erase_if(by_sequence_, [&](const auto& each) { return !recent.contains(each.first); });
  ++copies_;
  step_ = step.info();
  stored_ = std::move(stored);
  retention_ = std::move(retention);
  next_newest_.reset();
}

// A step that an earlier job copied is taken to share nothing, unless the file system shows it.
const std::vector<StoredParts::StoredPart>& StoredParts::parts_of(const StepInfo& step) {
  if (const auto known = by_sequence_.find(step.summary->sequence); known != by_sequence_.end())
    return known->second;
  std::vector<StoredPart> parts;
  probe([&] {
    for (FileRecord& file : parse_files(read_manifest(*open_step(step.folder))).files) {
      file.checksums = {};
      if (is_part_file(file)) parts.push_back({std::move(file), ++origins_});
    }
  });
  return by_sequence_[step.summary->sequence] = std::move(parts);
}

// Returns the newest step that the directory will still have after this one's commit, or null.
const StepInfo* StoredParts::next_newest() const {
  std::vector<std::int64_t> expiring;
  if (retention_.keep && step_.summary->sequence > newest_sequence(stored_)) {
    std::vector<StepInfo> after = stored_;
    std::erase_if(after, [&](const StepInfo& each) { return each.step == step_.step; });
    after.push_back(step_);
    PendingWarnings repeated;  // The commit gives the same ones.
    expiring = retention_.expired(after, *step_.summary, std::nullopt, repeated);
  }
  for (const StepInfo& each : stored_ | std::views::reverse) {
    const bool stays = std::ranges::count(expiring, each.step) == 0 || has_pin(each.folder);
    if (stays && each.step != step_.step) return &each;
  }
  return nullptr;
}

bool StoredParts::is_in_next_newest(const StepInfo& holder, const StoredPart& part) {
  if (!next_newest_) next_newest_ = next_newest();
  const StepInfo* const newest = *next_newest_;
  if (newest == nullptr) return false;
  return std::ranges::any_of(parts_of(*newest), [&](const StoredPart& other) {
    if (other.origin == part.origin) return true;
    if (!is_same_copy(other.record, part.record) || is_url(holder.folder)) return false;
    const Storage& storage = storage_for(holder.folder);
    const auto ours = storage.status(holder.folder / part.record.name);
    const auto theirs = storage.status(newest->folder / other.record.name);
    return ours && theirs && ours->is_same_file(*theirs);
  });
}

FileOrder StoredParts::order_for(std::size_t index, const FileRecord& file) {
  if (!is_part_file(file)) return {index};
  std::vector<StoredPart>& made = by_sequence_[step_.summary->sequence];
  for (const StepInfo& holder : stored_ | std::views::reverse | std::views::take(searched_steps)) {
    for (const StoredPart& part : parts_of(holder)) {
      if (!is_same_copy(part.record, file) || is_in_next_newest(holder, part)) continue;
      const bool checks = part.checked == 0 || copies_ - part.checked >= copies_between_checks;
      made.push_back({file, part.origin, checks ? copies_ : part.checked});
      return {index, holder.folder.filename() / part.record.name, checks};
    }
  }
  made.push_back({file, ++origins_, copies_});
  return {index};
}

}  // namespace headrace
