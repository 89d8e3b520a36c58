#include "checkpoint/history.h"

#include <fcntl.h>

#include <iostream>
#include <map>
#include <set>
#include <string>
#include <tuple>
#include <utility>
#include <vector>

#include "checkpoint/catalog.h"
#include "checkpoint/wire.h"
#include "core/fail.h"
#include "core/timeline.h"

namespace headrace {
namespace {

constexpr const char* partly_overwritten = "\nThe state has been partly overwritten.";

std::string bullets(const std::vector<std::string>& lines) {
  std::string out;
  for (const std::string& line : lines) out += "\n  " + line;
  return out;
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
       folder_name(step), ", and pass step=", step);
}

// The checkpoint to try next.
struct Choice {
  bool exists = false;
  std::int64_t step = 0;
  std::int64_t sequence = 0;
  std::string folder{};  // its name
  std::string root{};    // as rank 0 knows it

  static auto fields(auto& self) {
    return std::tie(self.exists, self.step, self.sequence, self.folder, self.root);
  }
};

struct Briefing {
  Choice choice;
  std::vector<std::string> damage;

  static auto fields(auto& self) { return std::tie(self.choice, self.damage); }
};

class Restore {
 public:
  Restore(const Path& root, const Planner& planner, const RestoreOptions& restore,
          const CheckpointerOptions& options, Council& council)
      : root_(root),
        planner_(planner),
        restore_(restore),
        options_(options),
        council_(council),
        call_(restore.step ? text("restore of step ", *restore.step) : "restore") {}

  std::optional<std::int64_t> run() try {
    for (;;) {
      const Choice next = agree_on_choice();
      if (!next.exists) break;
      if (try_to_use(next)) return next.step;
    }
    if (damage_.empty()) {
      refuse_step_folder(root_);
      return std::nullopt;
    }
    fail(Kind::damaged, "no checkpoint in ", root_.native(), " is whole:", bullets(damage_));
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
      Choice choice{.root = root_};
      if (const std::optional<Listed> next = choose()) {
        choice = {true, next->step, next->summary->sequence, next->folder.filename(), root_};
      }
      return std::vector(said.size(), wire::encode(Briefing{choice, damage_}));
    };
    auto [choice, damage] =
        wire::decode<Briefing>(council_.consult(call_, [] { return ""; }, decide));
    damage_ = std::move(damage);
    if (!choice.exists) council_.agree(call_, attempt([&] { check_sight(choice); }));
    return choice;
  }

  // Throws unless this rank sees in the directory what rank 0 does.
  void check_sight(const Choice& choice) const {
    if (council_.rank() == 0 || (!choice.exists && !damage_.empty())) return;
    std::optional<Summary> seen;
    if (choice.exists) {
      attempt([&] { seen = summary_of(root_ / choice.folder); });
      if (seen && seen->sequence == choice.sequence) return;
    } else if (Catalog(root_).list().empty()) {
      return;
    }
    throw RankError(
        text("the ranks cannot see the same directory: rank 0 finds ",
             choice.exists ? text("step ", choice.step) : "no checkpoint", " in ", choice.root,
             ", but rank ", council_.rank(), " finds ",
             choice.exists && !seen ? "no such step" : "another", " in ", root_.native()),
        {council_.rank()});
  }

  // The directory is listed afresh each time, since a writer may be changing it.
  std::optional<Listed> choose() {
    std::optional<Listed> chosen;
    for (Listed& each : Catalog(root_).list()) {
      if (restore_.step ? each.step != *restore_.step : skipped_.contains(each.step)) continue;
      if (each.summary) {
        chosen = std::move(each);
      } else {
        skip(each.step, Error(Kind::damaged, each.damage));
      }
    }
    if (restore_.step && !chosen) {
      refuse_step_folder(root_);
      fail_for_missing(root_, *restore_.step);
    }
    return chosen;
  }

  void skip(std::int64_t step, const Error& damage) {
    if (restore_.step) throw damage;
    skipped_.insert(step);
    damage_.push_back(text("step ", step, ": ", damage.what()));
  }

  bool try_to_use(const Choice& choice) {
    const Path path = root_ / choice.folder;
    std::optional<File> folder;
    std::ignore = attempt([&] { folder.emplace(path, O_RDONLY | O_DIRECTORY); });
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
      if (council_.agree(call_, {}, listed_again || is_there)) skip(choice.step, error);
      return false;
    }
    council_.agree(call_, plan.finish ? attempt(plan.finish) : nullptr);
    overwritten_ = false;

    if (!damage_.empty()) {
      warn(text("took step ", choice.step, ", and skipped damaged checkpoints:", bullets(damage_)));
    }
    if (!plan.mismatches.empty()) {
      warn(text("left out what does not match ", path.native(), ":", bullets(plan.mismatches)));
    }
    return true;
  }

  void warn(const std::string& message) const {
    if (options_.warn) return options_.warn(message);
    std::cerr << "headrace: " << message << '\n';
  }

  const Path& root_;
  const Planner& planner_;
  const RestoreOptions& restore_;
  const CheckpointerOptions& options_;
  Council& council_;
  const std::string call_;

  std::set<std::pair<std::int64_t, std::int64_t>> failed_;  // by step and sequence
  std::set<std::int64_t> skipped_;
  std::vector<std::string> damage_;
  bool overwritten_ = false;
};

}  // namespace

std::optional<std::int64_t> restore_from(const Path& root, const Planner& planner,
                                         const RestoreOptions& restore,
                                         const CheckpointerOptions& options, Council& council) {
  return Restore(root, planner, restore, options, council).run();
}

void fail_for_missing(const Path& root, std::int64_t step) {
  fail(Kind::invalid, root.native(), " has no checkpoint of step ", step);
}

}  // namespace headrace
