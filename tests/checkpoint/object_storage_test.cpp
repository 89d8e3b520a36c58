// The protocol on an object store, with a fault or a rival at each request in turn.
#include <gtest/gtest.h>

#include <algorithm>
#include <tuple>

#include "base/errors.h"
#include "checkpoint/repository/pins.h"
#include "storage/object/head.h"
#include "support/checkpoints.h"
#include "support/memory_bucket.h"

namespace headrace::test {
namespace {

class ObjectStore : public testing::Test {
 protected:
  ObjectStore() { start_afresh(); }
  void TearDown() override {
    bucket.set_faults();
    bucket.ignores_conditions = false;
    EXPECT_TRUE(finish_saves());
  }

  void start_afresh() {
    static int runs = 0;
    bucket.set_faults();
    const std::scoped_lock lock(bucket.mutex);
    bucket.objects.clear();
    bucket.late.clear();
    key = text("job", ++runs);
    url = "s3://memory/" + key;
  }

  // Resumes, saves sample(seed) as `step`, and returns whether that was acknowledged.
  [[nodiscard]] bool try_to_save(std::int64_t step, std::int64_t seed) const {
    Checkpointer writer(url, {.keep = Keep{.last = 1}, .warn = [](const std::string&) {}});
    State state = sample(0);
    const bool is_saved = !attempt([&] {
      writer.restore(state);
      writer.save(step, sample(seed)).wait();
    });
    std::ignore = attempt([&] { writer.close(); });
    return is_saved;
  }

  // Returns the seed of the state that a new job resumes with. Any warning is a failure.
  [[nodiscard]] std::int64_t resumed_seed() const {
    State state = sample(0);
    Checkpointer(url, {.warn = [](const std::string& warning) { ADD_FAILURE() << warning; }})
        .restore(state);
    const std::int64_t seed = std::stoll(state[1].tree);
    EXPECT_TRUE(same_state(state, sample(seed)));
    return seed;
  }

  [[nodiscard]] Names folders() const {
    Names names = MemoryClient().list(key).folders;
    names.erase(".headrace");
    return names;
  }

  // Makes the head name a writer on another machine, which was last heard of so long ago.
  void give_run_away(std::int64_t seconds_ago) const {
    const std::scoped_lock lock(bucket.mutex);
    const std::string name = join_key(key, head_name);
    Head head = Head::parse(bucket.objects.at(name).content, url);
    head.writer = {"rival", "elsewhere", "another machine", 1, "1"};
    head.nonce = random_token();
    bucket.store(name, head.to_text());
    bucket.objects.at(name).info.modified -= seconds_ago;
  }

  MemoryBucket& bucket = MemoryBucket::instance();
  std::string key;
  std::string url;
};

// The parameters are the fault, how many requests in a row have it, and the step that follows 1.
class ObjectStoreFaults : public ObjectStore,
                          public testing::WithParamInterface<std::tuple<Fault, int, int>> {};

TEST_P(ObjectStoreFaults, LoseNoAcknowledgedSave) {
  const auto [fault, count, step] = GetParam();
  for (int first = 0, made = 1; first <= made; ++first) {
    SCOPED_TRACE(first);
    start_afresh();
    ASSERT_TRUE(try_to_save(1, 1));
    made = 0;
    bucket.set_faults([&](const std::string&) {
      const int index = made++;
      return index >= first && index - first < count ? fault : Fault::none;
    });
    const bool is_saved = try_to_save(step, 2);
    bucket.set_faults();
    // Late requests come before the next job in one round, and after it in the next.
    if (first % 2 == 0) bucket.deliver_late();
    const std::int64_t seed = resumed_seed();
    EXPECT_TRUE(seed == 2 || (seed == 1 && !is_saved)) << seed;

    ASSERT_TRUE(try_to_save(step, 3));
    bucket.deliver_late();
    EXPECT_EQ(resumed_seed(), 3);
    ASSERT_TRUE(try_to_save(5, 5));
    EXPECT_EQ(storage_for(url).list(url), (std::vector<std::string>{".headrace", "step-5"}));
    // An upload that arrives after its committed step has been deleted is hidden, and stays.
    EXPECT_TRUE(fault == Fault::late || folders() == Names{"step-5"});
  }
}

// A thousand faults in a row are a kill.
INSTANTIATE_TEST_SUITE_P(Each, ObjectStoreFaults,
                         testing::Values(std::tuple(Fault::lost, 1, 2),
                                         std::tuple(Fault::lost_reply, 1, 1),
                                         std::tuple(Fault::late, 2, 1),
                                         std::tuple(Fault::late, 1000, 2),
                                         std::tuple(Fault::lost, 1000, 1)));

TEST_F(ObjectStore, NothingIsDeletedWhileACommitMayStillArrive) {
  ASSERT_TRUE(try_to_save(1, 1));
  // The head's writes that follow the manifest set the new step aside, and then exchange it.
  int heads = -1;
  bucket.set_faults([&](const std::string& request) {
    if (request.starts_with("put") && request.ends_with("manifest.json")) heads = 0;
    const bool is_head = heads >= 0 && request.starts_with("put") && request.ends_with(head_name);
    return is_head && ++heads > 1 ? Fault::late : Fault::none;
  });
  EXPECT_FALSE(try_to_save(1, 2));
  bucket.set_faults();
  bucket.deliver_late();
  EXPECT_EQ(resumed_seed(), 2);
}

TEST_F(ObjectStore, AWriterThatIsReplacedAtAnyRequestChangesNothingMore) {
  for (int at = 0, made = 1; at <= made; ++at) {
    SCOPED_TRACE(at);
    start_afresh();
    Checkpointer writer(url, {.keep = Keep{.last = 1}});
    writer.save(1, sample(1));
    writer.wait();
    made = 0;
    std::string rivals_head;
    bucket.set_faults([&](const std::string&) {
      if (made++ != at) return Fault::none;
      give_run_away(100);
      rivals_head = bucket.objects.at(join_key(key, head_name)).content;
      return Fault::none;
    });
    const bool is_saved = !attempt([&] { writer.save(2, sample(2)).wait(); });
    std::ignore = attempt([&] { writer.wait(); });
    bucket.set_faults();
    if (rivals_head.empty()) break;
    EXPECT_THROW(writer.save(3, sample(3)).wait(), Error);
    writer.close();
    EXPECT_EQ(bucket.objects.at(join_key(key, head_name)).content, rivals_head);
    const std::int64_t seed = resumed_seed();
    EXPECT_TRUE(seed == 2 || (seed == 1 && !is_saved)) << seed;
  }
}

TEST_F(ObjectStore, AWriterOfAnotherMachineIsReplacedOnlyOnceItsLeaseHasEnded) {
  ASSERT_TRUE(try_to_save(1, 1));
  give_run_away(0);
  bucket.set_faults([&](const std::string& request) {
    if (request.ends_with("lease")) bucket.store(key + "/.headrace/lease", "renewed");
    return Fault::none;
  });
  EXPECT_FALSE(try_to_save(2, 2));
  bucket.set_faults();
  bucket.objects.erase(key + "/.headrace/lease");
  give_run_away(100);
  EXPECT_TRUE(try_to_save(2, 2));
}

TEST_F(ObjectStore, WhatAFailedAttemptUploadsLateIsHiddenAndThenDeleted) {
  ASSERT_TRUE(try_to_save(1, 1));
  bucket.set_faults([](const std::string& request) {
    const bool is_data = request.starts_with("put") && request.ends_with(".safetensors");
    return is_data ? Fault::late : Fault::none;
  });
  EXPECT_FALSE(try_to_save(2, 2));
  bucket.set_faults();
  ASSERT_TRUE(try_to_save(3, 3));
  bucket.deliver_late();
  EXPECT_EQ(folders(), (Names{"step-2", "step-3"}));
  EXPECT_EQ(resumed_seed(), 3);
  ASSERT_TRUE(try_to_save(4, 4));
  EXPECT_EQ(folders(), Names{"step-4"});
}

TEST_F(ObjectStore, AServerThatIgnoresConditionsIsRefused) {
  bucket.ignores_conditions = true;
  EXPECT_FALSE(try_to_save(1, 1));
  EXPECT_EQ(folders(), Names{});
}

// The reader's request sees the bucket either before or after a whole save with its retention. The
// bucket changes behind the cache, as it does when the writer is another process.
TEST_F(ObjectStore, AReaderFindsAWholeStepWheneverTheWriterMovesOn) {
  ASSERT_TRUE(try_to_save(1, 1));
  const auto before = bucket.objects;
  ASSERT_TRUE(try_to_save(2, 2));
  const auto after = bucket.objects;
  for (int at = 0, made = 1; at <= made; ++at) {
    SCOPED_TRACE(at);
    bucket.objects = before;
    made = 0;
    bucket.set_faults([&](const std::string&) {
      if (made++ == at) bucket.objects = after;
      return Fault::none;
    });
    EXPECT_NE(resumed_seed(), 0);
    bucket.set_faults();
  }
}

TEST_F(ObjectStore, APinThatComesAfterTheDeletionFails) {
  ASSERT_TRUE(try_to_save(1, 1));
  ASSERT_TRUE(try_to_save(2, 2));
  EXPECT_FALSE(add_pin(url + "/step-1"));
  EXPECT_EQ(folders(), Names{"step-2"});
}

TEST_F(ObjectStore, TheRequestsOfASaveDoNotGrowWithTheSteps) {
  Checkpointer writer(url);
  std::vector<int> requests;
  bucket.set_faults([&](const std::string& request) {
    requests.back() += request.ends_with("lease") ? 0 : 1;
    return Fault::none;
  });
  for (std::int64_t step = 1; step <= 20; ++step) {
    requests.push_back(0);
    writer.save(step, sample(step));
    writer.wait();
  }
  bucket.set_faults();
  EXPECT_LE(*std::ranges::min_element(requests.end() - 3, requests.end()), 13);
}

TEST_F(ObjectStore, ARestoreAsksForNothingTwice) {
  ASSERT_TRUE(try_to_save(1, 1));
  Names requests;
  bucket.set_faults([&](const std::string& request) {
    EXPECT_TRUE(requests.insert(request).second || request.ends_with(".safetensors")) << request;
    return Fault::none;
  });
  EXPECT_EQ(resumed_seed(), 1);
  bucket.set_faults();
}

TEST_F(ObjectStore, AFailedUploadFreesTheBlocksThatTheStagerWaitsFor) {
  const auto large = [] {
    return State{{"model",
                  {{"fenced", noisy(DType::u8, {20 << 20}, 1), true},
                   {"odd", noisy(DType::u8, {(9 << 20) + 1}, 2)}}}};
  };
  Checkpointer writer(url, {.memory_budget = 1 << 20});
  const State state = large();
  bucket.set_faults([](const std::string& request) {
    return request.starts_with("part") ? Fault::lost : Fault::none;
  });
  EXPECT_THROW(writer.save(1, state).wait(), Error);
  bucket.set_faults([](const std::string& request) {
    return request.starts_with("list") ? Fault::lost : Fault::none;
  });
  EXPECT_THROW(writer.save(1, state).wait(), Error);
  bucket.set_faults();
  writer.save(1, state).wait();
  State restored{
      {"model",
       {{"fenced", empty(DType::u8, {20 << 20})}, {"odd", empty(DType::u8, {(9 << 20) + 1})}}}};
  writer.restore(restored);
  EXPECT_TRUE(same_state(restored, state));
}

TEST_F(ObjectStore, AliasesLeadToStepsAndTheLastOneTakesItsStepWithIt) {
  Checkpointer writer(url);
  for (const std::int64_t step : {1, 2}) {
    writer.save(step, sample(step),
                {.files = {{"lightning.json", R"({"names":["sub/last.ckpt"]})"}},
                 .commit = {.aliases = {.names = {url + "/sub/last.ckpt"}}}});
  }
  writer.close();
  EXPECT_EQ(folders(), Names{"step-2"});
  EXPECT_EQ(Checkpoint(url + "/sub/last.ckpt").step(), 2);
  EXPECT_EQ(storage_for(url).list(url + "/sub"), std::vector<std::string>{"last.ckpt"});
  EXPECT_EQ(storage_for(url).type(url + "/sub"), FileType::directory);
}

TEST_F(ObjectStore, ATrainersFoldersGoWithAllThatTheyHold) {
  Checkpointer writer(url, {.keep = Keep{.last = 1}, .format = DirectoryFormat::hugging_face});
  for (const std::int64_t step : {1, 2})
    writer.save(step, sample(step), {.commit = {.unlisted_files = {{"sub/file", "x"}}}});
  writer.close();
  EXPECT_EQ(folders(), Names{"checkpoint-2"});
  EXPECT_EQ(bucket.objects.at(key + "/checkpoint-2/sub/file").content, "x");
}

TEST(UploadParts, AreNeverMoreThanAStoreTakes) {
  for (const std::uint64_t bytes : {1ULL, 83'886'080'000ULL, 83'886'080'001ULL, 5ULL << 40}) {
    EXPECT_GE(upload_part_bytes(bytes), 5U << 20);
    EXPECT_GE(upload_part_bytes(bytes) * 10'000, bytes);
  }
}

}  // namespace
}  // namespace headrace::test
