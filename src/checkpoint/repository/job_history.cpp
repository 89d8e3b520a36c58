#include "checkpoint/repository/job_history.h"

#include <algorithm>
#include <cerrno>
#include <chrono>
#include <iterator>
#include <limits>
#include <ranges>
#include <utility>

#include "base/errors.h"
#include "checkpoint/repository/lineage.h"

namespace headrace {
namespace {

// A history gains a branch at each resume. Beyond this many, it forgets those with no checkpoint.
constexpr std::size_t remembered_branches = 256;

History shortened(const History& history, const std::vector<StepInfo>& listed) {
  if (history.size() <= remembered_branches) return history;
  std::set<std::int64_t> needed{run_of(history)};
  for (const StepInfo& each : listed) {
    if (each.summary) needed.insert(each.summary->branch);
  }
  const auto recent = history.end() - remembered_branches;
  History kept;
  std::copy_if(history.begin(), recent, std::back_inserter(kept),
               [&](const CheckpointId& last) { return needed.contains(last.branch); });
  kept.insert(kept.end(), recent, history.end());
  return kept;
}

// The clock keeps a commit ahead of steps that have been moved away, should they come back.
std::int64_t sequence_after(std::int64_t newest, const Path& root) {
  if (newest == std::numeric_limits<std::int64_t>::max()) {
    fail(Kind::damaged, "the newest checkpoint in ", root.native(), " has an impossible sequence");
  }
  const auto now = std::chrono::system_clock::now().time_since_epoch();
  return std::max<std::int64_t>(newest + 1, duration_cast<std::chrono::microseconds>(now).count());
}

}  // namespace

void JobHistory::restored(ReadCheckpoint reading, bool into_other_objects) {
  std::unique_lock lock(mutex_);
  // Before the first commit, a job that restores several checkpoints continues the newest of them.
  if (into_other_objects && !parent_.empty() && !reading.history.empty() &&
      (!own_steps_.empty() || reading.history.back() <= parent_.back())) {
    lock.unlock();
    return loaded(std::move(reading));
  }
  loads_.clear();
  if (!reading.history.empty()) return resume(std::move(reading));
  newest_seen_ = newest_seen_.value_or(reading.newest);
}

void JobHistory::loaded(ReadCheckpoint reading) {
  if (reading.history.empty()) return;
  const std::scoped_lock lock(mutex_);
  const std::int64_t step = reading.history.back().step;
  loads_.insert_or_assign(step, std::move(reading));
}

void JobHistory::found_damaged(const CheckpointId& id) {
  const std::scoped_lock lock(mutex_);
  damaged_.insert(id);
}

void JobHistory::resume(ReadCheckpoint reading) {
  parent_is_own_ = parent_is_own_ && reading.history.back() == parent_.back();
  parent_ = std::move(reading.history);
  has_resumed_ = true;
  newest_seen_ = std::max(newest_seen_.value_or(0), reading.newest);
}

// A load may be a resume or only an inspection, and the next save shows which. If that save goes on
// from where the job already was, the load was an inspection. Otherwise the job continues the
// highest step that it loaded at or below the step of the save.
void JobHistory::adopt_load(std::int64_t step) {
  if (loads_.empty()) return;
  const bool goes_on = !parent_.empty() && step >= parent_.back().step;
  const auto above = loads_.upper_bound(step);
  if (!goes_on && above != loads_.begin()) {
    ReadCheckpoint& reading = std::prev(above)->second;
    // Only a restore makes the job accept the commits of another job.
    if (!parent_.empty()) reading.newest = *newest_seen_;
    resume(std::move(reading));
  } else if (!goes_on && !overwrite_) {
    fail(Kind::invalid, "this job loaded step ", above->first, " of ", root_.native(),
         ", and step ", step, " is below it, so the job has not resumed; go on from step ",
         above->first,
         ", save to another directory, or pass overwrite=True to let this run "
         "replace the earlier one");
  }
  loads_.clear();
}

History JobHistory::parent() const {
  const std::scoped_lock lock(mutex_);
  return parent_;
}

bool JobHistory::needs_parent_check() const {
  const std::scoped_lock lock(mutex_);
  return !parent_is_own_ || !loads_.empty();
}

void JobHistory::check_save(std::int64_t step, const std::vector<StepInfo>& listed) {
  const std::scoped_lock lock(mutex_);
  adopt_load(step);
  check(step, listed);
}

void JobHistory::check(std::int64_t step, const std::vector<StepInfo>& listed) const {
  refuse_other_writer(listed);
  if (!overwrite_) refuse_earlier_run(step, listed);
}

void JobHistory::refuse_other_writer(const std::vector<StepInfo>& listed) const {
  if (!newest_seen_ || newest_sequence(listed) <= *newest_seen_) return;
  const char* since = parent_is_own_ ? "last saved" : "resumed";
  throw Error(Kind::storage,
              text("another job has committed step ", listed.back().step, " to ", root_.native(),
                   " since this one ", parent_.empty() ? "started" : since,
                   "; stop one of the two and restore again, or save to another directory"),
              EBUSY);
}

void JobHistory::refuse_earlier_run(std::int64_t step, const std::vector<StepInfo>& listed) const {
  const auto is_earlier = [&](const StepInfo& each) {
    // A damaged manifest does not tell its run. A job that resumed has been warned of it.
    if (!each.summary) return !has_resumed_ && !own_steps_.contains(each.step);
    return parent_.empty() || run_of(*each.summary) != run_of(parent_);
  };
  const auto same = std::ranges::find(listed, step, &StepInfo::step);
  const bool would_replace = same != listed.end() && is_earlier(*same);
  if (has_resumed_) {
    if (!would_replace) return;
    fail(Kind::invalid, same->folder.native(),
         " belongs to another run than the one that this job ",
         "resumed; move or remove it, or pass overwrite=True");
  }
  const auto reversed = std::views::reverse(listed);
  const auto newest = std::ranges::find_if(reversed, is_earlier);
  if (would_replace || (newest != reversed.end() && step <= newest->step)) {
    fail(Kind::invalid, root_.native(), " holds step ", std::max(step, newest->step),
         " of an earlier run; restore before saving step ", step, ", or pass overwrite=True");
  }
}

void JobHistory::assign_history(StepMetadata& summary, const std::vector<StepInfo>& listed) {
  const std::scoped_lock lock(mutex_);
  check(summary.step, listed);
  const std::int64_t parent = parent_.empty() ? 0 : parent_.back().sequence;
  summary.sequence =
      sequence_after(std::max({newest_seen_.value_or(0), newest_sequence(listed), parent}), root_);
  summary.branch = parent_is_own_ ? parent_.back().branch : summary.sequence;
  summary.continues = shortened(parent_, listed);

  for (const StepInfo& each : listed) {
    if (each.summary) damaged_.insert(each.summary->damaged.begin(), each.summary->damaged.end());
  }
  for (const StepInfo& each : listed) {
    if (each.summary && each.step != summary.step && damaged_.contains(each.summary->id())) {
      summary.damaged.push_back(each.summary->id());
    }
    if (each.summary && each.step != summary.step && each.is_stock) {
      summary.stock.push_back(each.summary->id());
    }
  }
  // A commit that fails may still have become visible, and must not be taken for another job's.
  newest_seen_ = summary.sequence;
}

void JobHistory::committed(const StepMetadata& summary) {
  const std::scoped_lock lock(mutex_);
  parent_ = history_of(summary);
  parent_is_own_ = true;
  own_steps_.insert(summary.step);
}

}  // namespace headrace
