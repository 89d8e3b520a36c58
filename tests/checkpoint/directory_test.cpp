// Which checkpoints a directory holds, and who may change it.
#include <atomic>
#include <cmath>
#include <thread>

#include "support/checkpoints.h"

namespace headrace::test {
namespace {

using Retention = WithDirectory;
using Resuming = WithDirectory;
using ForeignFiles = WithDirectory;
using Sharing = WithDirectory;

TEST_F(Retention, NothingIsDeletedByDefault) {
  run({0, 9, 10});
  EXPECT_EQ(steps(), (Steps{0, 9, 10}));
}

TEST_F(Retention, KeepsTheLastFewAndEveryNth) {
  run({1, 2, 3, 4, 5, 6, 7, 8}, {.keep = Keep{.last = 2, .every = 3}});
  EXPECT_EQ(steps(), (Steps{3, 6, 7, 8}));
  EXPECT_EQ(names_under(root / ".headrace"), Names{"lock"});
}

TEST_F(Retention, KeepsTheBestAcrossJobsIgnoringNanAndLaterEquals) {
  const std::vector<Metrics> history{
      {{"loss", std::nan("")}}, {{"loss", 1}}, {{"loss", 3}}, {{"loss", 1}},
      {{"other", 0}},           {{"loss", 2}}};
  for (const auto mode : {Keep::Mode::min, Keep::Mode::max}) {
    fs::remove_all(root);
    std::int64_t step = 0;
    for (const Metrics& metrics : history) {
      Checkpointer job(root, {.keep = Keep{.best = "loss", .mode = mode}});
      State nothing;
      job.restore(nothing);
      job.save(step++, {}, {.metrics = metrics});
    }
    EXPECT_EQ(steps(), (Steps{mode == Keep::Mode::min ? 1 : 2, 5}));
  }
}

TEST_F(Retention, FollowsCommitOrderAndNotStepNumbers) {
  run({500, 600, 700});
  run({100}, {.keep = Keep{.last = 3}, .overwrite = true});
  EXPECT_EQ(steps(), (Steps{600, 700, 100}));
  EXPECT_TRUE(resumes_at(100));
}

TEST_F(Retention, ADamagedManifestDoesNotCountAsAKeptCheckpoint) {
  Checkpointer job(root, {.keep = Keep{.last = 2}});
  for (const int step : {1, 2}) job.save(step, sample(step)).wait();
  write_file(root / "step-2/manifest.json", "damaged");
  job.save(3, sample(3)).wait();
  EXPECT_EQ(steps(), (Steps{1, 3}));
}

TEST_F(Retention, RemoveDeletesOneStepAndLeavesTheDirectoryFree) {
  run({1, 2});
  Checkpointer checkpointer(root);
  checkpointer.remove(2);
  EXPECT_TRUE(throws(Kind::invalid, "no checkpoint of step 2", [&] { checkpointer.remove(2); }));
  EXPECT_EQ(names_under(root), (Names{".headrace", "step-1"}));
  run({3});
  checkpointer.save(4, sample(4));
  checkpointer.remove(4);
  EXPECT_EQ(steps(), (Steps{1, 3}));
}

TEST_F(Retention, SenselessOptionsAreRefusedAtOnce) {
  const auto refused = [&](std::string_view words, const CheckpointerOptions& options) {
    return throws(Kind::invalid, words, [&] { const Checkpointer made(root, options); });
  };
  EXPECT_TRUE(refused("`last`", {.keep = Keep{.last = 0}}));
  EXPECT_TRUE(refused("`every`", {.keep = Keep{.every = 0}}));
  EXPECT_TRUE(refused("in bytes", {.memory_budget = 64}));
  EXPECT_TRUE(throws(Kind::invalid, "empty", [] { const Checkpointer made(""); }));
  EXPECT_TRUE(throws(Kind::invalid, "negative", [&] { Checkpointer(root).save(-1, {}); }));
}

TEST_F(Resuming, ARunThatForgotToRestoreIsRefusedAndLeavesTheDirectoryFree) {
  run({5, 10});
  Checkpointer forgetful(root);
  for (const std::int64_t step : {0, 5, 10}) {
    EXPECT_TRUE(throws(Kind::invalid, "restore before saving step " + std::to_string(step),
                       [&] { forgetful.save(step, sample(0)); }));
  }
  run({11});
  EXPECT_EQ(steps(), (Steps{5, 10, 11}));
}

TEST_F(Resuming, SavingAfterARollbackReplacesTheStepAndMakesItNewest) {
  run({1, 2, 3});
  Checkpointer checkpointer(root);
  State state = sample(unsaved);
  EXPECT_EQ(checkpointer.restore(state, {.step = 1}), 1);
  EXPECT_TRUE(same_state(state, sample(1)));
  checkpointer.save(2, sample(20));
  checkpointer.close();
  EXPECT_EQ(steps(), (Steps{1, 3, 2}));
  EXPECT_TRUE(resumes_at(2, 20));
  EXPECT_EQ(names_under(root / ".headrace"), (Names{"lock", "rollback"}));
}

TEST_F(Resuming, ACopiedCheckpointOpensElsewhere) {
  Checkpointer(base / "elsewhere").save(4, sample(4));
  fs::create_directories(root);
  fs::copy(base / "elsewhere/step-4", root / "step-4");
  EXPECT_TRUE(resumes_at(4));
}

TEST_F(ForeignFiles, StayWhenTheirCheckpointIsDeletedOrReplaced) {
  run({1, 2});
  for (const char* step : {"step-1", "step-2"}) {
    write_file(root / step / "config.json", "mine");
    write_file(root / step / "plots/loss.png", "mine");
  }
  Checkpointer checkpointer(root, {.keep = Keep{}, .overwrite = true});
  checkpointer.save(2, sample(20), {.files = {{"config.json", "saved"}}});
  checkpointer.close();
  EXPECT_EQ(names_under(root / "step-1"), (Names{"config.json", "plots"}));
  for (const char* name : {"step-1/config.json", "step-1/plots/loss.png", "step-2/config.json.1",
                           "step-2/plots/loss.png"}) {
    EXPECT_EQ(read_file(root / name), "mine");
  }
  EXPECT_TRUE(resumes_at(2, 20));
  EXPECT_EQ(warnings, "");
}

TEST_F(ForeignFiles, WithNamesLikeOursAreNeitherCheckpointsNorDeleted) {
  const auto names = {"step-1/model.safetensors", "step-2",
                      "step-03/manifest.json",    "step-4.bak/manifest.json",
                      "step-5.replaced/notes",    ".headrace/notes"};
  for (const char* name : names) write_file(root / name, "mine");
  State state;
  EXPECT_FALSE(Checkpointer(root, {.overwrite = true, .warn = warn}).restore(state).has_value());
  run({6, 7}, {.keep = Keep{}});
  EXPECT_EQ(steps(), Steps{7});
  EXPECT_TRUE(
      throws(Kind::storage, (root / "step-2").string(), [&] { run({2}, {.overwrite = true}); }));
  for (const char* name : names) EXPECT_EQ(read_file(root / name), "mine");
}

TEST_F(ForeignFiles, BehindALinkAreReadButNeverDeletedOrReplaced) {
  const fs::path theirs = base / "other/step-1";
  Checkpointer(base / "other").save(1, sample(1));
  const Names before = names_under(theirs);
  fs::create_directories(root / ".headrace");
  for (const char* link : {"step-1", ".headrace/saving-step-9", ".headrace/removing-step-1"}) {
    fs::create_directory_symlink(theirs, root / link);
  }
  EXPECT_TRUE(resumes_at(1));

  Checkpointer checkpointer(root, {.keep = Keep{}, .overwrite = true});
  checkpointer.save(2, sample(2)).wait();
  fs::remove(root / "step-2/model.safetensors");
  fs::create_symlink(theirs / "model.safetensors", root / "step-2/model.safetensors");
  fs::create_directory_symlink(theirs, root / "step-2/parent");
  checkpointer.save(3, sample(3));
  EXPECT_TRUE(throws(Kind::storage, "step-1", [&] { checkpointer.save(1, sample(9)).wait(); }));
  EXPECT_TRUE(throws(Kind::storage, "step-1", [&] { checkpointer.remove(1); }));
  checkpointer.close();

  EXPECT_EQ(names_under(theirs), before);
  EXPECT_EQ(names_under(root / "step-2"), Names{"parent"});
  State state = sample(unsaved);
  checkpointer.restore(state, {.step = 1});
  EXPECT_TRUE(same_state(state, sample(1)));
}

TEST_F(Sharing, ASecondWriterIsRefusedUntilTheFirstCloses) {
  Checkpointer first(root);
  Checkpointer second(root);
  first.save(1, sample(1)).wait();
  EXPECT_TRUE(throws(Kind::storage, "another writer holds " + root.string(),
                     [&] { second.save(2, sample(2)); }));
  EXPECT_TRUE(throws(Kind::storage, "another writer", [&] { second.remove(1); }));
  first.close();
  EXPECT_TRUE(throws(Kind::invalid, "is closed", [&] { first.save(2, sample(2)); }));
  second.save(2, sample(2)).wait();
  EXPECT_EQ(first.steps(), (Steps{1, 2}));
}

TEST_F(Sharing, ReadersAlwaysFindAWholeCheckpointBesideAWriterThatKeepsOne) {
  run({0});
  std::atomic<bool> writing = true;
  const auto read = [&] {
    Checkpointer reader(root, {.warn = [](const std::string& text) { ADD_FAILURE() << text; }});
    do {
      State state = sample(unsaved);
      EXPECT_FALSE(reader.steps().empty());
      ASSERT_NO_THROW(ASSERT_TRUE(reader.restore(state).has_value()));
      ASSERT_TRUE(same_state(state, sample(std::stoll(state[1].tree))));
    } while (writing);
  };
  const std::jthread first(read);
  const std::jthread second(read);
  Checkpointer writer(root, {.keep = Keep{}, .overwrite = true});
  // Every other save replaces a step.
  for (std::int64_t i = 1; i < 60; ++i) EXPECT_NO_THROW(writer.save(i / 2, sample(i)));
  EXPECT_NO_THROW(writer.close());
  writing = false;
}

TEST_F(Sharing, ThreadsMayUseOneCheckpointer) {
  Checkpointer checkpointer(root);
  const auto work = [&](std::int64_t first) {
    for (std::int64_t step = first; step < first + 4; ++step) {
      checkpointer.save(step, sample(step));
      checkpointer.fence();
      State state = sample(unsaved);
      EXPECT_EQ(checkpointer.restore(state, {.step = step}), step);
      EXPECT_TRUE(same_state(state, sample(step)));
      checkpointer.wait();
    }
  };
  {
    const std::jthread one(work, 0);
    const std::jthread other(work, 10);
  }
  EXPECT_EQ(steps().size(), 8U);
}

TEST_F(Sharing, AJobWithSeveralRanksMustSayThatOneSavesAlone) {
  const ScopedEnv ranks("WORLD_SIZE", "2");
  EXPECT_TRUE(throws(Kind::invalid, "distributed=False", [&] { run({1}); }));
  EXPECT_NO_THROW(run({1}, {.distributed = false}));
}

}  // namespace
}  // namespace headrace::test
