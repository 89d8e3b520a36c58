#include "checkpoint/save/reuse_history.h"

#include <algorithm>
#include <limits>
#include <tuple>
#include <utility>

#include "base/errors.h"
#include "checkpoint/save/save_resources.h"
#include "headrace/op.h"

namespace headrace {
namespace {

// The checks in the background read every copy once in this many saves.
constexpr std::int64_t check_period = 16;
// If they fall behind, a save itself checks a copy that has gone unread for this many.
constexpr std::int64_t longest_unchecked = check_period + (check_period / 2);
constexpr std::int64_t never_checked = std::numeric_limits<std::int64_t>::min();
// These are enough to choose a copy, unless the user deletes most of the newest steps.
constexpr std::size_t remembered_copies = 3;
constexpr std::size_t remembered_holders = 8;
constexpr std::size_t adopted_steps = 3;

// Returns the set of a rank's files that has this stem, if one does.
std::optional<FileSet> set_with(std::string_view stem, int rank, int ranks) {
  if (ranks == 1 || stem.ends_with(SavePlan::rank_suffix(rank, false))) return FileSet::unique;
  if (stem.ends_with(SavePlan::rank_suffix(rank, true))) return FileSet::shared;
  return std::nullopt;
}

bool have_same_tensors(const Part& part, const PartCopy& copy) {
  return std::ranges::equal(part.members, copy.members(), [](const auto& a, const auto& b) {
    return a.identity == b.identity && a.hash == b.hash;
  });
}

}  // namespace

ReuseHistory::ReuseHistory(PendingWarnings& warnings)
    : warnings_(warnings),
      streams_{SaveResources::background_stream("checkpoint hasher"),
               SaveResources::background_stream("checkpoint checker")} {}

void ReuseHistory::adopt(std::function<std::vector<StepInfo>()> list,
                         std::optional<std::int64_t> step, int rank, int ranks) {
  const std::scoped_lock lock(mutex_);
  if (!may_adopt_) return;
  const auto read = [=, this] {
    const CachedLookups scope;
    sets_ = {};
    // What cannot be read is written anew.
    if (attempt([&] { read_parts(list(), step, rank, ranks); })) sets_ = {};
    check_in_background(all_copies());
  };
  adopted_ = submit(hasher(), {.run = read, .name = "find reusable files"});
}

void ReuseHistory::read_parts(std::vector<StepInfo> listed, std::optional<std::int64_t> step,
                              int rank, int ranks) {
  std::erase_if(listed, [&](const StepInfo& each) { return !each.summary || each.is_stock; });
  if (listed.empty()) return;
  const auto found = std::ranges::find(listed, step.value_or(-1), &StepInfo::step);
  const StepInfo& base = found == listed.end() ? listed.back() : *found;
  // A manifest does not say which of its files have NaN.
  if (!base.summary->nan.empty() || (base.summary->ranks == 1) != (ranks == 1)) return;

  const auto read_step = [&](const StepInfo& info) {
    const auto folder = open_step(info.folder);
    const Manifest manifest = parse_files(read_manifest(*folder));
    for (const FileRecord& record : manifest.files) {
      const auto name = record.header_bytes > 0 ? PartName::of(record.name) : std::nullopt;
      const auto set = name && name->number > 0 ? set_with(name->stem, rank, ranks) : std::nullopt;
      if (!set || is_closed_) continue;
      std::ignore = attempt([&] {
        const Path path = info.folder / record.name;
        const auto status = storage_for(path).status(path);
        if (!status) return;
        const auto copy = PartCopy::read(*folder, manifest, record);
        copy->checked_at = never_checked;
        copy->has_been_duplicated = true;
        std::vector<Part>& parts = sets_.at(static_cast<std::size_t>(*set)).parts;
        if (&info == &base) parts.push_back({*name, copy->members()});
        const auto part = std::ranges::find_if(
            parts, [&](const Part& each) { return have_same_tensors(each, *copy); });
        if (part == parts.end()) return;
        auto same = std::ranges::find_if(
            part->copies, [&](const auto& each) { return is_same_copy(each->record(), record); });
        if (same == part->copies.end()) same = part->copies.insert(same, copy);
        (*same)->holders.push_back({info.step, &info - &listed.back(), path, *status});
        std::ranges::sort((*same)->holders, {}, &PartCopy::Holder::order);
      });
    }
  };
  read_step(base);
  for (const StepInfo& each : std::span(listed).last(std::min(adopted_steps, listed.size()))) {
    if (&each != &base) std::ignore = attempt([&] { read_step(each); });
  }
  for (FileSetHistory& set : sets_) {
    for (const Part& part : set.parts) {
      for (const PartMember& member : part.members)
        set.tensors[member.identity].whole.latest = member.hash;
    }
  }
}

void ReuseHistory::close() {
  is_closed_ = true;
  of(FileSet::unique);
  checked_.settle();
  streams_.clear();
}

FileSetHistory& ReuseHistory::of(FileSet set) {
  std::unique_lock lock(mutex_);
  may_adopt_ = false;
  const Task adopted = adopted_;
  lock.unlock();
  adopted.settle();
  return sets_.at(static_cast<std::size_t>(set));
}

void ReuseHistory::begin_save(std::int64_t step, Path folder, StepNeighbours neighbours) {
  folder_ = std::move(folder);
  step_ = step;
  neighbours_ = std::move(neighbours);
}

bool ReuseHistory::survives(const PartCopy::Holder& holder) const {
  return !neighbours_.ignores_others && holder.step != step_ &&
         std::ranges::count(neighbours_.expiring, holder.step) == 0;
}

std::optional<std::int64_t> ReuseHistory::locate(PartCopy& copy) {
  for (std::size_t i = copy.holders.size(); i-- > 0 && !copy.is_unusable;) {
    PartCopy::Holder& holder = copy.holders[i];
    const auto status = storage_for(holder.path).status(holder.path);
    if (!status) {
      copy.holders.erase(copy.holders.begin() + static_cast<std::ptrdiff_t>(i));
      continue;
    }
    // Something has written the file or replaced it, perhaps with the same bytes.
    if (std::exchange(holder.status, *status) != *status && !check(copy, holder, order_ + 1))
      copy.is_unusable = true;
    if (survives(holder)) return holder.order;
  }
  return std::nullopt;
}

std::shared_ptr<PartCopy> ReuseHistory::choose_copy(Part& part) {
  const CachedLookups scope;
  const auto is_in_parent = [this](const PartCopy::Holder& each) {
    return each.step == neighbours_.parent;
  };
  // The step that the job continues may be too old to be remembered, and then may have any copy.
  const bool knows_parent = std::ranges::any_of(part.copies, [&](const auto& each) {
    return std::ranges::any_of(each->holders, is_in_parent);
  });

  std::vector<std::pair<std::optional<std::int64_t>, std::shared_ptr<PartCopy>>> found;
  for (const auto& copy : std::exchange(part.copies, {})) {
    std::optional<std::int64_t> order;
    if (attempt([&] { order = locate(*copy); }) || copy->is_unusable || copy->holders.empty())
      continue;
    part.copies.push_back(copy);
    found.emplace_back(order, copy);
  }
  std::ranges::sort(found, {}, [](const auto& each) { return each.first; });
  // The last one is in the newest step that survives.
  if (!found.empty() && found.back().first) found.pop_back();

  for (const auto& [order, copy] : found) {
    const auto parent = std::ranges::find_if(copy->holders, is_in_parent);
    if (!knows_parent || (parent != copy->holders.end() && survives(*parent))) continue;
    if (const auto& other = copy->unconfirmed;
        other && survives(*other) && storage_for(other->path).exists(other->path)) {
      continue;
    }
    if (check(*copy, copy->holders.back(), order_ - longest_unchecked)) return copy;
    copy->is_unusable = true;
  }
  return nullptr;
}

bool ReuseHistory::check(PartCopy& copy, const PartCopy::Holder& holder, std::int64_t since) {
  if (copy.checked_at >= since) return !copy.is_unusable;
  const std::scoped_lock lock(copy.checking);
  if (copy.checked_at >= since || copy.is_unusable) return !copy.is_unusable;
  try {
    if (!copy.check(holder.path, is_closed_)) return false;
    copy.checked_at = order_.load();
    return true;
  } catch (const Error& error) {
    // The step may have been deleted or replaced meanwhile, which says nothing about the copy.
    std::optional<FileStatus> status;
    std::ignore = attempt([&] { status = storage_for(holder.path).status(holder.path); });
    if (error.kind() != Kind::damaged || status != holder.status) return false;
    copy.is_unusable = true;
    warnings_.add_once(holder.path,
                       text(error.what(), ". Its tensors are written anew; earlier steps that ",
                            "reused this file are damaged too, and `headrace verify` lists them"));
    return false;
  }
}

void ReuseHistory::add_unconfirmed(const Part& part, PartCopy& copy) const {
  copy.unconfirmed = {step_, 0, folder_ / part.name.file()};
}

void ReuseHistory::add_holder(Part& part, const std::shared_ptr<PartCopy>& copy) const {
  const Path path = folder_ / part.name.file();
  const auto status = storage_for(path).status(path);
  // A hard link keeps the older status, so that a write since then is still noticed.
  const bool is_link = status && status->inode != 0 && !copy->holders.empty() &&
                       status->is_same_file(copy->holders.back().status);
  const FileStatus known = is_link ? copy->holders.back().status : status.value_or(FileStatus());
  if (copy->holders.empty()) copy->checked_at = order_ + 1;

  std::erase(part.copies, copy);
  for (const auto& each : part.copies) {
    std::erase_if(each->holders, [&](const auto& holder) { return holder.step == step_; });
    each->unconfirmed.reset();
  }
  std::erase_if(part.copies, [](const auto& each) { return each->holders.empty(); });
  if (part.copies.size() >= remembered_copies) part.copies.erase(part.copies.begin());
  part.copies.push_back(copy);

  auto& holders = copy->holders;
  std::erase_if(holders, [&](const auto& holder) { return holder.step == step_; });
  if (holders.size() >= remembered_holders) holders.erase(holders.begin());
  holders.push_back({step_, order_ + 1, path, known});
  copy->unconfirmed.reset();
}

std::vector<std::shared_ptr<PartCopy>> ReuseHistory::all_copies() const {
  std::vector<std::shared_ptr<PartCopy>> copies;
  for (const FileSetHistory& set : sets_) {
    for (const Part& part : set.parts) {
      std::ranges::copy_if(part.copies, std::back_inserter(copies), [](const auto& each) {
        return !each->is_unusable && !each->holders.empty() && each->has_been_duplicated;
      });
    }
  }
  return copies;
}

void ReuseHistory::end_save() {
  ++order_;
  std::vector<std::pair<std::int64_t, std::shared_ptr<PartCopy>>> copies;
  std::uint64_t total = 0;
  for (const auto& copy : all_copies()) {
    copies.emplace_back(copy->checked_at, copy);
    total += copy->record().data_bytes;
  }
  check_credit_ = std::min(total, check_credit_ + (total / check_period) + 1);
  if (!checked_.done()) return;

  std::ranges::stable_sort(copies, {}, [](const auto& each) { return each.first; });
  std::vector<std::shared_ptr<PartCopy>> due;
  for (const auto& [checked_at, copy] : copies) {
    if (copy->record().data_bytes > check_credit_) break;
    check_credit_ -= copy->record().data_bytes;
    due.push_back(copy);
  }
  check_in_background(due);
}

void ReuseHistory::check_in_background(const std::vector<std::shared_ptr<PartCopy>>& copies) {
  for (const auto& copy : copies) {
    const auto run = [this, weak = std::weak_ptr(copy), holder = copy->holders.back(),
                      since = order_.load()] {
      if (const auto alive = weak.lock(); alive && !is_closed_)
        std::ignore = attempt([&] { check(*alive, holder, since); });
    };
    checked_ = submit(streams_.back(), {.run = run});
  }
}

}  // namespace headrace
