// The trainers' directories after a kill or a power cut at each file-system call.
#include <atomic>
#include <cerrno>

#include "base/errors.h"
#include "faults/journal.h"
#include "support/campaign.h"
#include "support/checkpoints.h"

namespace headrace::test {
namespace {

class TrainerFolder : public WithDirectory {
 protected:
  using Check = std::function<void(const fs::path& directory, std::int64_t acknowledged)>;

  // Records `job`, which calls `acknowledge` after each commit, and then checks each state that it
  // could have left. A kill keeps every change so far, and a power cut only those that were synced.
  void check_every_state(bool can_exchange, const std::function<void()>& job, const Check& check) {
    {
      const Interposed listening([&](const Call& call) {
        if (call.name == "exchange" && !can_exchange) return EINVAL;
        journal_.note(call);
        noted_ = journal_.size();
        return proceed;
      });
      job();
    }
    for (std::size_t calls = 0; calls <= journal_.size() && !HasFailure();
         calls += sanitized ? 11 : 1) {
      for (int variant = 0; variant < amount(3, 20); ++variant) {
        SCOPED_TRACE(text("after ", calls, " calls, variant ", variant));
        Random random((calls * 1000) + static_cast<std::size_t>(variant));
        fs::remove_all(base / "after");
        const auto survives = [&] { return variant == 0 || (variant > 1 && random.one_in(2)); };
        journal_.replay(calls, survives, base / "after");
        check(base / "after" / root.lexically_relative(base),
              std::ranges::count_if(acknowledged_at_, [&](auto at) { return at <= calls; }));
      }
    }
  }

  void acknowledge(Checkpointer& job) {
    job.wait();
    acknowledged_at_.push_back(noted_);
  }

  // A state that holds only a number, since each one that is checked costs several files.
  static State numbered(std::int64_t number) { return {{"number", {}, std::to_string(number)}}; }

  static std::int64_t number_in(const fs::path& folder) {
    return std::stoll(Checkpoint(folder).entry("number")->tree);
  }

 private:
  Journal journal_{base};
  std::atomic<std::size_t> noted_ = 0;
  std::vector<std::size_t> acknowledged_at_;
};

class HuggingFaceFolder : public TrainerFolder, public testing::WithParamInterface<bool> {};

TEST_P(HuggingFaceFolder, AlwaysHoldsWholeCheckpointsWithAllTheirFiles) {
  const CheckpointerOptions options{
      .keep = Keep{}, .overwrite = true, .format = DirectoryFormat::hugging_face};
  const auto job = [&] {
    Checkpointer trainer(root, options);
    for (std::int64_t nth = 1; const std::int64_t step : {1, 2, 2}) {
      trainer.save(step, numbered(nth++), {.commit = {.unlisted_files = {{"spare/adapter", "x"}}}});
      acknowledge(trainer);
    }
  };
  check_every_state(GetParam(), job, [&](const fs::path& directory, std::int64_t acknowledged) {
    std::int64_t newest = 0;
    for (const std::string& name : fs::exists(directory) ? names_under(directory) : Names()) {
      if (name == "_headrace") continue;
      newest = std::max(newest, number_in(directory / name));
      EXPECT_EQ(read_file(directory / name / "spare/adapter"), "x");
    }
    EXPECT_GE(newest, acknowledged);
    Checkpointer(directory, options).save(9, numbered(9));
    EXPECT_EQ(names_under(directory), (Names{"_headrace", "checkpoint-9"}));
    EXPECT_EQ(names_under(directory / "_headrace"), Names{"lock"});
  });
}

INSTANTIATE_TEST_SUITE_P(WithAndWithoutExchange, HuggingFaceFolder, testing::Bool());

class LightningFolder : public TrainerFolder {
 protected:
  // Saves as N.ckpt and last.ckpt, and removes the name before.
  static void save(Checkpointer& job, const fs::path& directory, std::int64_t step) {
    const AliasUpdate aliases{{directory / text(step, ".ckpt"), directory / "last.ckpt"},
                              {directory / text(step - 1, ".ckpt")}};
    job.save(step, numbered(step),
             {.files = {{"lightning.json", R"({"names":[]})"}}, .commit = {.aliases = aliases}});
  }
};

TEST_F(LightningFolder, EveryNameLeadsToAWholeCheckpointAndLastIsNeverOlderThanAcknowledged) {
  const auto job = [&] {
    Checkpointer trainer(root);
    for (const int step : {1, 2}) {
      save(trainer, root, step);
      acknowledge(trainer);
    }
  };
  check_every_state(true, job, [&](const fs::path& directory, std::int64_t acknowledged) {
    for (const std::string& name : fs::exists(directory) ? names_under(directory) : Names()) {
      if (!name.ends_with(".ckpt")) continue;
      EXPECT_GE(number_in(directory / name), name == "last.ckpt" ? acknowledged : 1);
    }
    EXPECT_TRUE(acknowledged == 0 || fs::exists(directory / "last.ckpt"));
    Checkpointer next(directory, {.overwrite = true});
    save(next, directory, 3);
    next.close();
    EXPECT_EQ(number_in(directory / "last.ckpt"), 3);
    EXPECT_EQ(names_under(directory / ".headrace"), Names{"lock"});
  });
}

TEST_F(LightningFolder, ACopyInALinksPlaceIsReplacedWithNoMomentWithoutALast) {
  Checkpointer trainer(root);
  save(trainer, root, 1);
  trainer.wait();
  fs::remove(root / "last.ckpt");
  fs::copy(root / "step-1", root / "last.ckpt");
  const Interposed watching([&](const Call&) {
    EXPECT_TRUE(fs::exists(root / "last.ckpt/manifest.json") ||
                fs::exists(root / "last.replaced.ckpt/manifest.json"));
    return proceed;
  });
  save(trainer, root, 2);
  trainer.close();
  EXPECT_EQ(names_under(root), (Names{".headrace", "2.ckpt", "last.ckpt", "step-2"}));
}

TEST_F(LightningFolder, AMountWithoutLinksFailsTheSaveAndLosesNothing) {
  Checkpointer trainer(root);
  save(trainer, root, 1);
  trainer.wait();
  const Interposed mount([](const Call& call) { return call.name == "symlink" ? EPERM : proceed; });
  save(trainer, root, 2);
  EXPECT_TRUE(throws(Kind::storage, "symbolic link", [&] { trainer.close(); }));
  EXPECT_EQ(number_in(root / "1.ckpt"), 1);
}

}  // namespace
}  // namespace headrace::test
