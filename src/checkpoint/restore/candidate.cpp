#include "checkpoint/restore/candidate.h"

#include <algorithm>

#include "base/errors.h"
#include "checkpoint/repository/lineage.h"
#include "checkpoint/repository/unlisted.h"

namespace headrace {
namespace {

// Throws if the directory is itself a step's folder, where the job would otherwise start afresh.
void refuse_step_folder(const Path& root) {
  std::int64_t step = 0;
  if (attempt([&] { step = summary_of(root).step; })) return;
  fail(Kind::invalid, root.native(), " is one step's folder; open the directory that holds it as ",
       NameFormat().folder_name(step), ", and pass step=", step);
}

std::string abandonment_of(const StepInfo& listed) {
  return text(listed.folder.native(), " was abandoned by a rollback; pass step=", listed.step,
              " to take it all the same");
}

}  // namespace

Candidate CandidateSelector::next(const RestoreTier* tier) {
  const CachedLookups scope;
  if (!options_.folder.empty()) return named_folder();
  storage_for(root_).refuse_dangling_link(root_);
  if (!options_.step && tier == nullptr) prefetch_directory(root_);
  const std::vector<StepInfo> listed = tier != nullptr ? tier->listing().steps : repository_.list();
  const StepInfo* chosen = nullptr;
  for (const StepInfo& each : listed) {
    if (options_.step ? each.step != *options_.step : skipped_.contains(each.step)) continue;
    if (!each.summary) {
      skip(each.step, Error(Kind::damaged, each.damage));
    } else if (options_.step || !each.abandoned) {
      chosen = &each;
    }
  }
  reading_ = {chosen != nullptr ? history_of(*chosen->summary) : History(),
              tier != nullptr ? tier->listing().newest : newest_sequence(listed)};
  if (chosen == nullptr)
    return {.root = root_, .warnings = explain_absence(listed), .damage = damage_};
  Candidate result = candidate(*chosen->summary, chosen->folder.filename(), listed);
  if (!options_.step) add_default_warnings(result, *chosen->summary, listed);
  return result;
}

void CandidateSelector::skip(std::int64_t step, const Error& damage) {
  if (options_.step || !options_.folder.empty()) throw damage;
  skipped_.insert(step);
  damage_.push_back(text("step ", step, ": ", damage.what()));
}

Candidate CandidateSelector::named_folder() const {
  const StepMetadata summary = summary_of(root_ / options_.folder);
  std::vector<StepInfo> beside;  // only a warning about NaN needs the other steps
  if (!summary.nan.empty()) {
    const NameFormat trainers(DirectoryFormat::hugging_face);
    beside = Catalog(root_, trainers.step_named(options_.folder) ? trainers : NameFormat()).list();
  }
  return candidate(summary, options_.folder, beside);
}

// Describes a checkpoint, with a warning if one of its parameters holds NaN.
Candidate CandidateSelector::candidate(const StepMetadata& summary, const Path& folder,
                                       const std::vector<StepInfo>& listed) const {
  Candidate result{true, summary.step, summary.sequence, folder, root_, {}, damage_};
  if (summary.nan.empty()) return result;
  const StepInfo* good = last_good(listed, summary);
  std::string warning = text("in step ", summary.step, ", ", summary.nan, " holds NaN");
  if (good != nullptr)
    warning += text("; the last checkpoint without any is step ", good->step, ", in ",
                    good->folder.native());
  result.warnings.push_back(std::move(warning));
  return result;
}

// Warns of other folders that the user may have expected the restore to take by default.
void CandidateSelector::add_default_warnings(Candidate& chosen, const StepMetadata& summary,
                                             const std::vector<StepInfo>& listed) const {
  std::vector<std::string> skipped;
  for (const Unlisted& each : find_unlisted(root_)) {
    if (each.is_skipped_for(chosen.step)) skipped.push_back(each.problem);
  }
  // An abandoned step is worth a warning only if it is the newest commit. That happens when the
  // commits that followed the rollback have gone.
  if (listed.back().abandoned) skipped.push_back(abandonment_of(listed.back()));

  if (!skipped.empty())
    chosen.warnings.push_back(
        text("took step ", chosen.step, ", and skipped:", first_bullets(skipped)));
  const auto is_in_the_way = [&](const StepInfo& each) {
    return each.summary && each.step > chosen.step && run_of(*each.summary) != run_of(summary);
  };
  const auto other = std::ranges::find_if(listed, is_in_the_way);
  if (other != listed.end() && !overwrite_ && !options_.alone) {
    chosen.warnings.push_back(
        text("took step ", chosen.step, ", the newest. ", other->folder.native(),
             " is of an earlier run, so a save of that step will be refused; move or "
             "remove it, or pass overwrite=True"));
  }
}

// Returns the warnings for a directory with nothing to restore. Throws unless this is a first run,
// or damage explains the absence.
std::vector<std::string> CandidateSelector::explain_absence(
    const std::vector<StepInfo>& listed) const {
  refuse_step_folder(root_);
  if (options_.step) fail_for_missing(root_, *options_.step);

  std::vector<std::string> found;
  for (const StepInfo& each : listed) {
    if (each.abandoned) found.push_back(abandonment_of(each));
  }
  const bool may_start = overwrite_ && found.empty();
  bool has_damage = false;
  for (const Unlisted& each : find_unlisted(root_)) {
    has_damage = has_damage || each.type == Unlisted::Type::incomplete;
    if (!may_start || each.type != Unlisted::Type::foreign) found.push_back(each.problem);
  }
  if (found.empty() || !damage_.empty()) return found;
  if (may_start) return {text("found no checkpoint to resume, and skipped:", first_bullets(found))};
  fail(has_damage ? Kind::damaged : Kind::invalid, root_.native(),
       " has no checkpoint to resume, but this is not a first run:", first_bullets(found),
       "\nTo start afresh, use another directory",
       listed.empty() ? ", or pass overwrite=True. That leaves these alone, but lets the job "
                        "replace and delete the steps of any other headrace run there."
                      : ".");
}

std::string bullets(const std::vector<std::string>& lines) {
  std::string out;
  for (const std::string& line : lines) out += "\n  " + line;
  return out;
}

std::string first_bullets(std::vector<std::string> lines) {
  constexpr std::size_t most = 10;
  if (lines.size() > most + 1) {
    lines[most] = text("and ", lines.size() - most, " more");
    lines.resize(most + 1);
  }
  return bullets(lines);
}

}  // namespace headrace
