#include "checkpoint/restore/restore_operation.h"

#include <algorithm>
#include <map>
#include <set>
#include <string>
#include <tuple>
#include <utility>
#include <vector>

#include "checkpoint/repository/catalog.h"
#include "checkpoint/repository/lineage.h"
#include "checkpoint/repository/retention.h"
#include "checkpoint/repository/unlisted.h"
#include "checkpoint/repository/warnings.h"
#include "checkpoint/wire.h"
#include "core/fail.h"
#include "core/timeline.h"
#include "storage/mount.h"

namespace headrace {
namespace {

constexpr const char* partly_overwritten = "\nThe state has been partly overwritten.";

std::string bullets(const std::vector<std::string>& lines) {
  std::string out;
  for (const std::string& line : lines) out += "\n  " + line;
  return out;
}

// The same for a list whose end adds little, since a directory may have thousands of names.
std::string first_bullets(std::vector<std::string> lines) {
  constexpr std::size_t most = 10;
  if (lines.size() > most + 1) {
    lines[most] = text("and ", lines.size() - most, " more");
    lines.resize(most + 1);
  }
  return bullets(lines);
}

// Moves the targets that cannot take their stored tensor to the mismatches, and drops repeats.
void screen(const Checkpoint& checkpoint, RestorePlan& plan) {
  using View = std::tuple<const void*, DType, Dims, Dims>;
  std::map<View, std::pair<std::size_t, std::string>> filled;
  std::erase_if(plan.targets, [&](const Checkpoint::Target& target) {
    const auto& [id, tensor, path, portion] = target;
    const auto refuse = [&](const auto&... why) {
      plan.mismatches.push_back(text(target.path, " ", why...));
      return true;
    };
    if (const auto misfit = checkpoint.misfit(target)) return refuse(*misfit);
    if (tensor.bytes() == 0) return true;
    const auto [first, is_new] =
        filled.try_emplace({tensor.data, tensor.dtype, tensor.shape, tensor.strides}, id, path);
    if (is_new) return false;
    if (first->second.first == id) return true;
    return refuse("is tied to ", first->second.second, ", but was not when it was saved");
  });
}

// Finding nothing there would start the job afresh.
void refuse_step_folder(const Path& root) {
  std::int64_t step = 0;
  if (attempt([&] { step = summary_of(root).step; })) return;
  fail(Kind::invalid, root.native(), " is one step's folder; open the directory that holds it as ",
       NameFormat().folder_name(step), ", and pass step=", step);
}

// The checkpoint to try next.
struct Choice {
  bool exists = false;
  std::int64_t step = 0;
  std::int64_t sequence = 0;
  std::string folder{};                 // its name
  std::string root{};                   // as rank 0 knows it
  std::vector<std::string> warnings{};  // to give if it is taken, or if there is none

  static auto fields(auto& self) {
    return std::tie(self.exists, self.step, self.sequence, self.folder, self.root, self.warnings);
  }
};

struct Briefing {
  Choice choice;
  std::vector<std::string> damage;

  static auto fields(auto& self) { return std::tie(self.choice, self.damage); }
};

class Restore {
 public:
  Restore(const Repository& repository, const Planner& planner, const RestoreOptions& restore,
          const CheckpointerOptions& options, Council& council, JobHistory& history)
      : repository_(repository),
        root_(repository.root()),
        planner_(planner),
        restore_(restore),
        options_(options),
        council_(council),
        history_(history),
        call_(restore.step ? text("restore of step ", *restore.step) : "restore") {}

  std::optional<std::int64_t> run() try {
    for (;;) {
      const Choice next = agree_on_choice();
      if (!next.exists && !damage_.empty()) {
        fail(Kind::damaged, "no checkpoint in ", root_.native(), " is whole:", bullets(damage_),
             first_bullets(next.warnings));
      }
      if (next.exists && !try_to_use(next)) continue;
      restore_.alone ? history_.loaded(reading_)
                     : history_.restored(reading_, restore_.into_other_objects);
      for (const std::string& message : std::exchange(warnings_, {})) warn(message);
      for (const std::string& message : next.warnings) warn(message);
      return next.exists ? std::optional(next.step) : std::nullopt;
    }
  } catch (const RankError& error) {
    if (!overwritten_) throw;
    throw RankError(text(error.what(), partly_overwritten), error.ranks());
  } catch (const Error& error) {
    if (!overwritten_) throw;
    throw Error(error.kind(), text(error.what(), partly_overwritten), error.system_code());
  }

 private:
  Choice agree_on_choice() {
    const auto decide = [this](const std::vector<std::string>& said) {
      const Choice choice = choose();
      return std::vector(said.size(), wire::encode(Briefing{choice, damage_}));
    };
    auto [choice, damage] =
        wire::decode<Briefing>(council_.consult(call_, [] { return ""; }, decide));
    damage_ = std::move(damage);
    if (!choice.exists) council_.agree(call_, attempt([&] { check_sight(choice); }));
    return choice;
  }

  // Throws unless this rank sees in the directory what rank 0 does, or comes to see it.
  void check_sight(const Choice& choice) const {
    if (council_.rank() == 0 || (!choice.exists && !damage_.empty())) return;
    std::optional<Summary> seen;
    const auto sees_the_same = [&] {
      if (!choice.exists) return repository_.list().empty();
      attempt([&] { seen = summary_of(root_ / choice.folder); });
      return seen && seen->sequence == choice.sequence;
    };
    if (await_visible(sees_the_same, visibility_limit(root_ == choice.root, options_.timeout)))
      return;
    throw RankError(
        text("the ranks cannot see the same directory: rank 0 finds ",
             choice.exists ? text("step ", choice.step) : "no checkpoint", " in ", choice.root,
             ", but rank ", council_.rank(), " finds ",
             choice.exists && !seen ? "no such step" : "another", " in ", root_.native()),
        {council_.rank()});
  }

  // The directory is listed afresh each time, since a writer may be changing it.
  Choice choose() {
    if (!restore_.folder.empty()) return choose_named_folder();
    storage_for(root_).refuse_dangling_link(root_);
    const std::vector<Listed> listed = repository_.list();
    const Listed* chosen = nullptr;
    for (const Listed& each : listed) {
      if (restore_.step ? each.step != *restore_.step : skipped_.contains(each.step)) continue;
      if (!each.summary) {
        skip(each.step, Error(Kind::damaged, each.damage));
      } else if (restore_.step || !each.abandoned) {
        chosen = &each;
      }
    }
    reading_ = {chosen != nullptr ? history_of(*chosen->summary) : History(),
                newest_sequence(listed)};
    if (chosen == nullptr) return {.root = root_, .warnings = explain_absence(listed)};
    return {true,
            chosen->step,
            chosen->summary->sequence,
            chosen->folder.filename(),
            root_,
            restore_.step ? notes_on_nan(*chosen->summary, listed) : notes_on(*chosen, listed)};
  }

  [[nodiscard]] Choice choose_named_folder() const {
    const Summary summary = summary_of(root_ / restore_.folder);
    std::vector<Listed> beside;
    if (!summary.nan.empty()) {
      const NameFormat trainers(DirectoryFormat::hugging_face);
      beside =
          Catalog(root_, trainers.step_named(restore_.folder) ? trainers : NameFormat()).list();
    }
    return {true,
            summary.step,
            summary.sequence,
            restore_.folder,
            root_,
            notes_on_nan(summary, beside)};
  }

  // What the user should know about the checkpoint that is taken by default.
  [[nodiscard]] std::vector<std::string> notes_on(const Listed& chosen,
                                                  const std::vector<Listed>& listed) const {
    std::vector<std::string> skipped;
    for (const Unlisted& each : find_unlisted(root_)) {
      if (each.is_skipped_for(chosen.step)) skipped.push_back(each.problem);
    }
    // Unless the rollback's own commits have gone, nobody expects to resume from what it left.
    if (listed.back().abandoned) skipped.push_back(abandonment_of(listed.back()));

    std::vector<std::string> notes = notes_on_nan(*chosen.summary, listed);
    if (!skipped.empty())
      notes.push_back(text("took step ", chosen.step, ", and skipped:", first_bullets(skipped)));
    const auto is_in_the_way = [&](const Listed& each) {
      return each.summary && each.step > chosen.step &&
             run_of(*each.summary) != run_of(*chosen.summary);
    };
    const auto other = std::ranges::find_if(listed, is_in_the_way);
    if (other != listed.end() && !options_.overwrite && !restore_.alone) {
      notes.push_back(text("took step ", chosen.step, ", the newest. ", other->folder.native(),
                           " is of an earlier run, so a save of that step will be refused; move or "
                           "remove it, or pass overwrite=True"));
    }
    return notes;
  }

  static std::vector<std::string> notes_on_nan(const Summary& summary,
                                               const std::vector<Listed>& listed) {
    if (summary.nan.empty()) return {};
    const Listed* good = last_good(listed, summary);
    return {text("in step ", summary.step, ", ", summary.nan, " holds NaN",
                 good == nullptr ? ""
                                 : text("; the last checkpoint without any is step ", good->step,
                                        ", in ", good->folder.native()))};
  }

  static std::string abandonment_of(const Listed& listed) {
    return text(listed.folder.native(), " was abandoned by a rollback; pass step=", listed.step,
                " to take it all the same");
  }

  // Throws unless this is a first run, or all that is there is damaged. Gives what else is there.
  [[nodiscard]] std::vector<std::string> explain_absence(const std::vector<Listed>& listed) const {
    refuse_step_folder(root_);
    if (restore_.step) fail_for_missing(root_, *restore_.step);

    std::vector<std::string> found;
    for (const Listed& each : listed) {
      if (each.abandoned) found.push_back(abandonment_of(each));
    }
    const bool may_start = options_.overwrite && found.empty();
    bool has_damage = false;
    for (const Unlisted& each : find_unlisted(root_)) {
      has_damage = has_damage || each.type == Unlisted::Type::incomplete;
      if (!may_start || each.type != Unlisted::Type::foreign) found.push_back(each.problem);
    }
    if (found.empty() || !damage_.empty()) return found;
    if (may_start)
      return {text("found no checkpoint to resume, and skipped:", first_bullets(found))};
    fail(has_damage ? Kind::damaged : Kind::invalid, root_.native(),
         " has no checkpoint to resume, but this is not a first run:", first_bullets(found),
         "\nTo start afresh, use another directory",
         listed.empty() ? ", or pass overwrite=True. That leaves these alone, but lets the job "
                          "replace and delete the steps of any other headrace run there."
                        : ".");
  }

  void skip(std::int64_t step, const Error& damage) {
    if (restore_.step || !restore_.folder.empty()) throw damage;
    skipped_.insert(step);
    damage_.push_back(text("step ", step, ": ", damage.what()));
  }

  bool try_to_use(const Choice& choice) {
    const Path path = root_ / choice.folder;
    std::unique_ptr<Folder> folder;
    std::ignore = attempt([&] { folder = storage_for(path).open_folder(path); });
    std::optional<Checkpoint> checkpoint;
    RestorePlan plan;
    const auto make_plan = [&] {
      const timeline::Span span("plan");
      check_sight(choice);
      plan = planner_(checkpoint.emplace(path));
      screen(*checkpoint, plan);
      // After a partial read, whatever was left out would keep a damaged checkpoint's values.
      if (!plan.mismatches.empty() && (restore_.strict || overwritten_)) {
        fail(Kind::mismatch, "the state does not match ", path.native(), ":",
             bullets(plan.mismatches));
      }
    };
    try {
      // No rank writes anything before all have a plan.
      council_.agree(call_, attempt(make_plan));
      overwritten_ = overwritten_ || plan.in_place;
      council_.agree(call_, attempt([&] {
                       checkpoint->read(plan.targets, plan.streams, options_.memory_budget);
                     }));
    } catch (const Error& error) {
      if (error.kind() != Kind::damaged) throw;
      // One that a writer took away meanwhile is not damaged, and will not be listed again.
      const bool listed_again = !failed_.emplace(choice.step, choice.sequence).second;
      const bool is_there = folder && folder->is_in_place();
      if (!council_.agree(call_, {}, listed_again || is_there)) return false;
      if (!reading_.history.empty()) history_.found_damaged(reading_.history.back());
      skip(choice.step, error);
      return false;
    }
    council_.agree(call_, plan.finish ? attempt(plan.finish) : nullptr);
    overwritten_ = false;

    if (!damage_.empty()) {
      warnings_.push_back(
          text("took step ", choice.step, ", and skipped damaged checkpoints:", bullets(damage_)));
    }
    if (!plan.mismatches.empty()) {
      warnings_.push_back(
          text("left out what does not match ", path.native(), ":", bullets(plan.mismatches)));
    }
    return true;
  }

  void warn(const std::string& message) const { warn_through(options_.warn, message); }

  const Repository& repository_;
  const Path& root_;
  const Planner& planner_;
  const RestoreOptions& restore_;
  const CheckpointerOptions& options_;
  Council& council_;
  JobHistory& history_;
  const std::string call_;

  std::set<std::pair<std::int64_t, std::int64_t>> failed_;  // by step and sequence
  std::set<std::int64_t> skipped_;
  std::vector<std::string> damage_;
  bool overwritten_ = false;
  JobHistory::Reading reading_;  // of the latest choice, on rank 0
  std::vector<std::string> warnings_;
};

}  // namespace

std::optional<std::int64_t> restore_from(const Repository& repository, const Planner& planner,
                                         const RestoreOptions& restore,
                                         const CheckpointerOptions& options, Council& council,
                                         JobHistory& history) {
  return Restore(repository, planner, restore, options, council, history).run();
}

}  // namespace headrace
