#include "headrace/headrace.h"
#include "runtime/race_check.h"
#include "support/programs.h"

namespace headrace::test {
namespace {

class Races : public testing::Test {
 protected:
  void SetUp() override {
    if (!RaceCheck::is_on()) GTEST_SKIP() << "needs HEADRACE_CHECK=1";
  }

  const Device device = test_device();
  const Tensor a = allocate(Place::device, 64, device);
  const Tensor b = allocate(Place::device, 64, device);
};

// The plan of `random` without its nth event, or nothing if it has no more.
std::shared_ptr<graph::Runner> without_event(const RandomProgram& random, std::size_t nth) {
  graph::Schedule schedule = random.schedule();
  for (graph::StreamAssignment::Step& step : schedule.assignment.steps) {
    if (nth < step.waits.size()) {
      step.waits.erase(step.waits.begin() + static_cast<std::ptrdiff_t>(nth));
      return graph::Runner::of(std::move(schedule), 4);
    }
    nth -= step.waits.size();
  }
  return nullptr;
}

TEST_F(Races, EveryRemovedEventIsReported) {
  const RandomProgram random(1, 20, device);
  std::size_t removed = 0;
  for (; const auto runner = without_event(random, removed); ++removed) {
    EXPECT_TRUE(throws(Kind::invalid, "race: 'a move' on", [&] { runner->run({}).wait(); }));
  }
  EXPECT_GT(removed, 3U);
}

TEST_F(Races, ACallOnMemoryThatItsOperationLeftOutIsReportedByNameAndStream) {
  Program program(device);
  program.add([](const Stream&) {}, {.reads = {b}, .name = "reader"});
  program.add([&](const Stream&) { copy(b, a); }, {.reads = {a}, .name = "careless"});
  for (const char* words : {"'reader' on", "copy in 'careless' on", "stream 0", "stream 1"}) {
    EXPECT_TRUE(throws(Kind::invalid, words, [&] { program.run().wait(); }));
  }
}

TEST_F(Races, SoIsOneThatMeetsATaskOutsideTheProgram) {
  if (!device.is_host()) GTEST_SKIP() << "there such calls are queued in the caller's order";
  const Stream other({}, 0, "other");
  const Gate gate(other);
  submit(other, {.reads = {b.range()}, .name = "outsider"});
  Program program;
  program.add([&](const Stream&) { copy(b, a); }, {.name = "careless"});
  EXPECT_TRUE(throws(Kind::invalid, "outsider on cpu other", [&] { program.run().wait(); }));
}

TEST(RaceCheck, FollowsWaitsFromStreamToStreamAndForgetsWhatHasEnded) {
  RaceCheck check;
  const auto writing = [] { return MemoryAccess{"a task", {}, RangeSet({{8, 16}})}; };
  const auto first = check.begin("one", {});
  EXPECT_FALSE(check.add_access(*first, writing()));
  const auto between = check.begin("two", {&first, 1});
  const auto ordered = check.begin("two", {});
  EXPECT_FALSE(check.add_access(*ordered, writing()));
  EXPECT_TRUE(check.add_access(*check.begin("three", {&between, 1}), writing()));
  check.end(*ordered);
  EXPECT_FALSE(check.add_access(*check.begin("four", {}), writing()));
}

}  // namespace
}  // namespace headrace::test
