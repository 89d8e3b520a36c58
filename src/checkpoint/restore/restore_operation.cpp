#include "checkpoint/restore/restore_operation.h"

#include <algorithm>
#include <utility>

#include "base/errors.h"
#include "checkpoint/coordinator/serialization.h"
#include "checkpoint/repository/warnings.h"
#include "checkpoint/restore/candidate.h"
#include "checkpoint/restore/restore_plan.h"
#include "checkpoint/restore/shared_reader.h"
#include "storage/mount.h"
#include "trace/timeline.h"

namespace headrace {
namespace {

constexpr const char* partly_overwritten = "\nThe state has been partly overwritten.";

// Checks a plan's targets. If `strict` is set, it throws unless the whole state matches.
void check_plan(Checkpoint& checkpoint, RestorePlan& plan, bool strict, const Path& path) {
  check_targets(checkpoint, plan);
  if (strict && !plan.mismatches.empty())
    fail(Kind::mismatch, "the state does not match ", path.native(), ":", bullets(plan.mismatches));
}

std::string left_out_heading(const Path& path) {
  return text("left out what does not match ", path.native(), ":");
}

// Runs one restore on one rank. For each candidate, rank 0 chooses it, every rank plans, every rank
// reads, and every rank finishes its plan. The ranks agree on the outcome after each of these
// phases, so that all of them take the same step, or all go on to the next candidate.
class RestoreOperation {
 public:
  RestoreOperation(const Repository& repository, const Planner& planner,
                   const RestoreOptions& restore, const CheckpointerOptions& options,
                   Coordinator& coordinator, JobHistory& history, RestoreTier* tier)
      : repository_(repository),
        root_(repository.root()),
        planner_(planner),
        restore_(restore),
        options_(options),
        coordinator_(coordinator),
        history_(history),
        tier_(tier),
        selector_(repository, restore, options.overwrite),
        call_(restore.step ? text("restore of step ", *restore.step) : "restore") {}

  std::optional<std::int64_t> run() try {
    for (;;) {
      const auto began = CachedLookups::Clock::now();
      Candidate next = agree_on_candidate();
      // What rank 0 has just learned from a store need not be asked again to open the step.
      lookups_since_ = coordinator_.rank() == 0 ? began : CachedLookups::Clock::now();
      if (!next.exists && !next.damage.empty()) {
        fail(Kind::damaged, "no checkpoint in ", root_.native(), " is whole:", bullets(next.damage),
             first_bullets(next.warnings));
      }
      if (next.exists && !try_to_use(next)) continue;
      restore_.alone ? history_.loaded(selector_.reading())
                     : history_.restored(selector_.reading(), restore_.into_other_objects);
      for (const std::string& message : next.warnings) warn_through(options_.warn, message);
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
  Candidate agree_on_candidate() {
    if (tier_ != nullptr) tier_->survey(coordinator_);
    const auto decide = [this](const std::vector<std::string>& said) {
      Candidate next = selector_.next(tier_);
      if (tier_ != nullptr)
        std::ranges::copy(tier_->listing().warnings, back_inserter(next.warnings));
      return std::vector(said.size(), wire::encode(next));
    };
    auto candidate =
        wire::decode<Candidate>(coordinator_.gather_scatter(call_, [] { return ""; }, decide));
    if (!candidate.exists)
      coordinator_.check_all(call_, attempt([&] { check_visible(candidate); }));
    return candidate;
  }

  // Throws unless this rank sees the same checkpoint as rank 0, or the same lack of one. It waits
  // for a while, because a network file system may show changes late.
  void check_visible(const Candidate& candidate) const {
    if (coordinator_.rank() == 0 || (!candidate.exists && !candidate.damage.empty())) return;
    std::optional<StepMetadata> seen;
    auto sees_the_same = [&, is_repeat = false]() mutable {
      if (std::exchange(is_repeat, true)) CachedLookups::renew();
      if (!candidate.exists) return repository_.list().empty();
      probe([&] { seen = summary_of(root_ / candidate.folder); });
      return seen && seen->sequence == candidate.sequence;
    };
    if (await_visible(sees_the_same, visibility_limit(root_ == candidate.root, options_.timeout)))
      return;
    throw RankError(
        text("the ranks cannot see the same directory: rank 0 finds ",
             candidate.exists ? text("step ", candidate.step) : "no checkpoint", " in ",
             candidate.root, ", but rank ", coordinator_.rank(), " finds ",
             candidate.exists && !seen ? "no such step" : "another", " in ", root_.native(),
             "; put the directory on a file system that all ranks share"),
        {coordinator_.rank()});
  }

  // Restores the candidate, and adds to its warnings. Returns false if it is damaged or has gone.
  bool try_to_use(Candidate& candidate) {
    const Path path = root_ / candidate.folder;
    const auto open_on_nodes =
        tier_ != nullptr ? tier_->locate(candidate.sequence, coordinator_) : nullptr;
    std::unique_ptr<Folder> folder;
    std::optional<Checkpoint> checkpoint;
    RestorePlan plan;
    const auto open = [&] {
      if (open_on_nodes) return void(checkpoint.emplace(open_on_nodes()));
      const CachedLookups scope(lookups_since_);
      std::ignore = attempt([&] { folder = storage_for(path).open_folder(path); });
      check_visible(candidate);
      checkpoint.emplace(path);
    };
    const auto make_plan = [&] {
      const timeline::Span span("plan");
      plan = planner_(*checkpoint);
      // After a partial read of a damaged checkpoint, a mismatch is an error even without `strict`,
      // because the tensors that are left out would keep that checkpoint's values.
      check_plan(*checkpoint, plan, restore_.strict || overwritten_, path);
    };
    // Planning and finishing read little, and may call collectives of the program's. So their reads
    // are shared only if some rank lacks a file.
    bool lacks_files = false;
    const auto on_all_ranks = [&](bool shares_reads, const std::function<void()>& work) {
      if (!shares_reads) return void(coordinator_.check_all(call_, attempt(work)));
      share_reads_during(work, checkpoint->source(), coordinator_, call_, options_.memory_budget);
    };
    try {
      const auto failure = attempt(open);
      lacks_files = coordinator_.check_all(
          call_, failure,
          !failure && std::ranges::count(checkpoint->source().reach(), Reach::none) > 0);
      // No rank writes anything before all have a plan.
      on_all_ranks(lacks_files, make_plan);
      overwritten_ = overwritten_ || plan.in_place;
      on_all_ranks(true,
                   [&] { checkpoint->read(plan.targets, plan.streams, options_.memory_budget); });
    } catch (const Error& error) {
      if (error.kind() != Kind::damaged) throw;
      if (open_on_nodes) {
        tier_->reject(candidate.sequence, error);
        return false;
      }
      // A checkpoint that a writer deleted during the read is not damaged. It counts as damaged
      // only if its folder is still there, or if it has failed before.
      const bool listed_again = !failed_.emplace(candidate.step, candidate.sequence).second;
      const bool is_there = folder && folder->is_in_place();
      if (!coordinator_.check_all(call_, {}, listed_again || is_there)) return false;
      if (!selector_.reading().history.empty())
        history_.found_damaged(selector_.reading().history.back());
      selector_.skip(candidate.step, error);
      return false;
    }
    on_all_ranks(lacks_files, [&] {
      if (plan.finish) plan.finish();
    });
    overwritten_ = false;

    const auto warn_first = [&](const std::string& heading, const std::vector<std::string>& lines) {
      if (!lines.empty())
        candidate.warnings.insert(candidate.warnings.begin(), heading + bullets(lines));
    };
    warn_first(left_out_heading(path), plan.mismatches);
    warn_first(text("took step ", candidate.step, ", and skipped damaged checkpoints:"),
               candidate.damage);
    return true;
  }

  const Repository& repository_;
  const Path& root_;
  const Planner& planner_;
  const RestoreOptions& restore_;
  const CheckpointerOptions& options_;
  Coordinator& coordinator_;
  JobHistory& history_;
  RestoreTier* const tier_;
  CandidateSelector selector_;  // only rank 0's makes choices
  const std::string call_;      // names the operation in errors about other ranks

  std::set<std::pair<std::int64_t, std::int64_t>> failed_;  // the step and sequence of each failure
  CachedLookups::Clock::time_point lookups_since_;
  bool overwritten_ = false;  // a read that did not finish has changed the caller's tensors
};

}  // namespace

std::optional<std::int64_t> restore_from(const Repository& repository, const Planner& planner,
                                         const RestoreOptions& restore,
                                         const CheckpointerOptions& options,
                                         Coordinator& coordinator, JobHistory& history,
                                         RestoreTier* tier) {
  return RestoreOperation(repository, planner, restore, options, coordinator, history, tier).run();
}

void restore_opened(Checkpoint& checkpoint, RestorePlan plan, bool strict, const Path& path,
                    const std::function<void(const std::string&)>& warn) {
  const timeline::Span span("restore");
  check_plan(checkpoint, plan, strict, path);
  try {
    checkpoint.read(plan.targets, plan.streams);
    if (plan.finish) plan.finish();
  } catch (const Error& error) {
    if (!plan.in_place) throw;
    throw Error(error.kind(), text(error.what(), partly_overwritten), error.system_code());
  }
  if (!plan.mismatches.empty())
    warn_through(warn, left_out_heading(path) + bullets(plan.mismatches));
}

}  // namespace headrace
