// A job with a local tier, after a kill, a power cut or a failure at one file-system call after
// another. With HEADRACE_SOAK, no call is left out.
#include <atomic>
#include <cerrno>

#include "base/errors.h"
#include "faults/journal.h"
#include "support/campaign.h"
#include "support/checkpoints.h"

namespace headrace::test {
namespace {

class LocalTierFaults : public WithDirectory {
 protected:
  // The job saves these steps. Each holds its own position in the list, from 1.
  static constexpr std::array<std::int64_t, 5> steps{1, 2, 3, 3, 5};

  [[nodiscard]] CheckpointerOptions options() const {
    return {.keep = Keep{.last = 1, .every = 2}, .warn = [](const std::string&) {}, .local = local};
  }

  static State holding(std::int64_t number) {
    const Tensor tensor = empty(DType::i64, {1});
    *static_cast<std::int64_t*>(tensor.data) = number;
    return {{"model", {{"number", tensor}}}};
  }

  // Returns the number that the job resumes with, or 0 on a first run.
  static std::int64_t resume(Checkpointer& job) {
    State state = holding(0);
    job.restore(state);
    return *static_cast<std::int64_t*>(state.front().tensors.front().tensor.data);
  }

  // The next job must resume at `committed` or later, and bring the directory up to date.
  void check_recovery(std::int64_t committed, std::int64_t copied, bool has_step_two) const {
    Checkpointer without_tier(directory);
    EXPECT_GE(resume(without_tier), copied);
    Checkpointer next(directory, options());
    const std::int64_t resumed = resume(next);
    EXPECT_GE(resumed, committed);
    next.wait();
    EXPECT_EQ(resume(without_tier), resumed);
    EXPECT_TRUE(!has_step_two || fs::exists(directory / "step-2"));
    next.save(9, holding(9));
    next.close();
    EXPECT_EQ(resume(without_tier), 9);
    EXPECT_EQ(names_under(directory / ".headrace"), (Names{"identity", "lock"}));
  }

  const fs::path top = base / "top";
  const fs::path directory = top / "run";
  const fs::path local = top / "disk";
};

TEST_F(LocalTierFaults, AKillOrAPowerCutLosesNoCommittedStep) {
  fs::create_directory(top);
  Journal journal(top);
  std::atomic<std::size_t> noted = 0;
  std::vector<std::size_t> committed_at;
  std::vector<std::size_t> copied_at;
  {
    const Interposed listening([&](const Call& call) {
      journal.note(call);
      noted = journal.size();
      return proceed;
    });
    Checkpointer job(directory, options());
    for (std::int64_t number = 1; const std::int64_t step : steps) {
      job.save(step, holding(number++)).wait();
      committed_at.push_back(noted);
      job.wait();
      copied_at.push_back(noted);
    }
  }
  for (std::size_t calls = 0; calls <= journal.size() && !HasFailure();
       calls += static_cast<std::size_t>(amount(sanitized ? 41 : 7, 1))) {
    const auto has_passed = [&](std::size_t at) { return at <= calls; };
    for (int variant = 0; variant < amount(2, 20); ++variant) {
      SCOPED_TRACE(text("after ", calls, " calls, variant ", variant));
      Random random((calls * 1000) + static_cast<std::size_t>(variant));
      // The tier knows a directory by its path, so the state is made in the same place.
      fs::remove_all(top);
      journal.replay(calls, [&] { return variant == 0 || random.one_in(2); }, top);
      const std::int64_t committed = std::ranges::count_if(committed_at, has_passed);
      check_recovery(committed, std::ranges::count_if(copied_at, has_passed), committed >= 2);
    }
  }
}

TEST_F(LocalTierFaults, AFailedCallLosesNoCommittedStepAndTheJobGoesOn) {
  for (int failing = 0; !HasFailure(); failing += amount(sanitized ? 61 : 17, 1)) {
    SCOPED_TRACE(text("call ", failing, " fails"));
    fs::remove_all(top);
    std::atomic<int> calls = 0;
    std::int64_t committed = 0;
    bool has_step_two = false;
    bool has_closed = false;
    {
      const Interposed breaking([&](const Call&) { return calls++ == failing ? ENOSPC : proceed; });
      Checkpointer job(directory, options());
      for (std::int64_t number = 1; const std::int64_t step : steps) {
        if (!attempt([&] { job.save(step, holding(number)).wait(); })) {
          committed = number;
          has_step_two = has_step_two || step == 2;
        }
        ++number;
      }
      has_closed = !attempt([&] { job.close(); });
      // The first call throws only one of the failures that nobody has seen.
      std::ignore = attempt([&] { job.close(); });
    }
    EXPECT_GE(committed, 4);
    check_recovery(committed, has_closed ? committed : 0, has_step_two);
    if (calls <= failing) break;
  }
}

}  // namespace
}  // namespace headrace::test
