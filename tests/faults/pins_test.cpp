// Pins under failures, kills and power cuts, and beside a job's retention.
#include "checkpoint/repository/pins.h"

#include <atomic>
#include <cerrno>

#include "base/errors.h"
#include "faults/journal.h"
#include "support/checkpoints.h"

namespace headrace::test {
namespace {

class Pins : public WithDirectory, public testing::WithParamInterface<DirectoryFormat> {
 protected:
  static State only(std::int64_t number) { return {{"number", {}, std::to_string(number)}}; }

  // Returns the steps that are left once a later job has saved step 9.
  [[nodiscard]] Steps after_a_later_job(const fs::path& directory) const {
    Checkpointer later(directory, options);
    later.save(9, only(9));
    later.close();
    for (const std::int64_t step : later.steps())
      EXPECT_EQ(Checkpoint(later.path(step)).step(), step);
    return later.steps();
  }

  const CheckpointerOptions options{.keep = Keep{}, .overwrite = true, .format = GetParam()};
};

TEST_P(Pins, OneThatWasAcknowledgedOutlivesAKillOrAPowerCutAtAnyCall) {
  Journal journal(base);
  std::atomic<std::size_t> noted = 0;
  std::size_t pinned = 0;
  std::size_t removing = 0;
  {
    const Interposed listening([&](const Call& call) {
      journal.note(call);
      noted = journal.size();
      return proceed;
    });
    Checkpointer job(root, options);
    job.save(1, only(1));
    job.pin(1);
    pinned = noted;
    for (const int step : {1, 2}) job.save(step, only(step));
    job.wait();
    removing = noted;
    job.remove(1);
  }
  const fs::path directory = base / "after" / root.lexically_relative(base);
  for (std::size_t calls = pinned; calls <= journal.size() && !HasFailure();
       calls += sanitized ? 7 : 1) {
    for (int variant = 0; variant < 3; ++variant) {
      SCOPED_TRACE(text("after ", calls, " calls, variant ", variant));
      Random random(calls);
      fs::remove_all(base / "after");
      const auto survives = [&] { return variant == 0 || (variant == 2 && random.one_in(2)); };
      journal.replay(calls, survives, base / "after");
      const Steps left = after_a_later_job(directory);
      EXPECT_TRUE(calls > removing || left == (Steps{1, 9}));
      EXPECT_TRUE(calls < journal.size() || left == Steps{9});
    }
  }
}

TEST_P(Pins, AFailedCallIsReportedAndTheNextAttemptHolds) {
  for (int failing = 0; !HasFailure(); ++failing) {
    SCOPED_TRACE(failing);
    fs::remove_all(root);
    Checkpointer(root, options).save(1, only(1));
    int calls = 0;
    bool has_failed_to_write = false;
    {
      const Interposed faults([&](const Call& call) {
        if (calls++ != failing) return proceed;
        has_failed_to_write = call.name == "create" || call.name == "fsync";
        return EIO;
      });
      const bool threw = attempt([&] { Checkpointer(root).pin(1); }) != nullptr;
      EXPECT_TRUE(threw || !has_failed_to_write);
      if (threw) Checkpointer(root).pin(1);
    }
    EXPECT_EQ(after_a_later_job(root), (Steps{1, 9}));
    if (calls <= failing) break;
  }
}

TEST_P(Pins, OneThatComesJustAsRetentionTakesTheStepStillHolds) {
  Checkpointer(root, options).save(1, only(1));
  const fs::path folder = Checkpointer(root, options).path(1);
  const Interposed evaluator([&](const Call& call) {
    if (call.name == "rename" && call.path == folder) std::ofstream(folder / pin_name).close();
    return proceed;
  });
  EXPECT_EQ(after_a_later_job(root), (Steps{1, 9}));
}

INSTANTIATE_TEST_SUITE_P(InBothFormats, Pins,
                         testing::Values(DirectoryFormat::steps, DirectoryFormat::hugging_face));

}  // namespace
}  // namespace headrace::test
