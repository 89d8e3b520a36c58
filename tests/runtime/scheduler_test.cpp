// What runs after what, and where failures go.
#include <array>
#include <atomic>
#include <mutex>
#include <thread>

#include "headrace/transfer.h"
#include "support/layouts.h"

namespace headrace::test {
namespace {

using namespace std::chrono_literals;

constexpr Range low{100, 200};
constexpr Range middle{150, 250};
constexpr Range high{200, 300};

void burn() { throw Error(Kind::storage, "the first cause"); }

testing::AssertionResult fails_with_the_cause(const Task& task) {
  return throws(Kind::storage, "the first cause", [&] { task.wait(); });
}

class Scheduling : public testing::Test {
 protected:
  void TearDown() override { drain(); }

  // Whether `later` has to wait for `earlier`, on another stream.
  bool waits(Op earlier, Op later) {
    Gate gate(first);
    submit(first, std::move(earlier));
    const bool related = !conflicts(later.reads, later.writes).empty();
    const Task task = submit(second, std::move(later));
    if (related) {
      EXPECT_TRUE(is_held(task));
      gate.open();
    }
    task.wait();
    gate.open();
    drain();
    return related;
  }

  Stream first;
  Stream second;
  Stream third;
  std::atomic<int> runs = 0;
  std::function<void()> count = [this] { ++runs; };
};

TEST_F(Scheduling, AnOpWaitsExactlyWhenOneOfTheTwoWritesSharedBytes) {
  EXPECT_TRUE(waits({.writes = {low}}, {.reads = {middle}}));
  EXPECT_TRUE(waits({.reads = {low}}, {.writes = {middle}}));
  EXPECT_TRUE(waits({.writes = {low}}, {.writes = {{199, 200}}}));
  EXPECT_FALSE(waits({.reads = {low}}, {.reads = {low}}));
  EXPECT_FALSE(waits({.writes = {low}}, {.reads = {high}, .writes = {high}}));
  EXPECT_FALSE(waits({.writes = {low}}, {.writes = {{150, 150}}}));
  EXPECT_FALSE(waits({.writes = {{300, 400}, low}}, {.writes = {high}}));
}

TEST_F(Scheduling, AnOpThatIsHeldBackKeepsItsPlaceInItsStream) {
  Gate gate(first);
  submit(second, {.after = {gate.task()}, .run = count});
  const Task behind = submit(second, {.run = [this] { EXPECT_EQ(runs, 1); }});
  EXPECT_TRUE(is_held(behind));
}

TEST_F(Scheduling, WaitOnOrdersAStreamWithoutBlockingTheCaller) {
  Gate gate(first);
  gate.task().wait_on(second);
  const Task task = submit(second, {.run = count});
  EXPECT_TRUE(is_held(task));
  gate.open();
  second.synchronize();
  EXPECT_EQ(runs, 1);
}

TEST_F(Scheduling, ATimeoutEndsTheWaitAndNotTheWork) {
  for (const Device device : {Device(), mock_device(), minimal_device()}) {
    Gate gate{Stream(device)};
    for (const auto timeout : {-1ms, 0ms, 5ms}) EXPECT_FALSE(gate.task().wait_for(timeout));
    EXPECT_FALSE(gate.task().wait_for(std::chrono::nanoseconds::min()));
    EXPECT_FALSE(gate.task().done());
    gate.open();
    EXPECT_TRUE(gate.task().wait_for(std::chrono::nanoseconds::max()));
    EXPECT_TRUE(gate.task().done());
  }
}

TEST_F(Scheduling, AFailureReachesReadersAndFollowersWhetherOrNotItHasHappenedYet) {
  for (const bool already : {false, true}) {
    Gate gate(first);
    const Task failing = submit(first, {.writes = {low}, .run = burn});
    if (already) {
      gate.open();
      failing.settle();
    }
    const Task reader = submit(second, {.reads = {low}, .writes = {high}, .run = count});
    const Task next = submit(Stream(mock_device()), {.reads = {high}});
    const Task follower = submit(third, {.after = {next}, .run = count});
    gate.open();
    for (const Task& task : {follower, next, reader, failing}) {
      EXPECT_TRUE(fails_with_the_cause(task));
    }
    EXPECT_EQ(runs, 0);
  }
}

TEST_F(Scheduling, AFailureSparesOpsThatUseNoneOfItsResults) {
  const Task failing = submit(first, {.reads = {high}, .writes = {low}, .run = burn});
  submit(first, {.run = count}).wait();
  submit(second, {.writes = {high}, .run = count}).wait();
  submit(second, {.writes = {low}, .run = count}).wait();
  submit(third, {.reads = {low}, .run = count}).wait();
  EXPECT_EQ(runs, 4);
}

TEST_F(Scheduling, OnlyAWaitReportsAFailureAndThenItsMemoryIsFreeToUse) {
  const Task failing = submit(first, {.writes = {low}, .run = burn});
  first.synchronize();
  EXPECT_TRUE(failing.settle_for(0s));
  EXPECT_TRUE(failing.unreported_failure() != nullptr);
  EXPECT_TRUE(throws(Kind::storage, "the first cause", [&] { failing.wait_on(second); }));
  EXPECT_TRUE(failing.unreported_failure() == nullptr);
  EXPECT_TRUE(fails_with_the_cause(failing));
  EXPECT_NO_THROW(submit(second, {.reads = {low}}).wait());
}

TEST_F(Scheduling, AnOpThatIsSkippedStillOrdersThoseThatFollowIt) {
  for (const Device device : {Device(), mock_device()}) {
    const Task failing = submit(third, {.run = burn});
    Gate gate(first);
    submit(first, {.writes = {low}});
    submit(Stream(device), {.writes = {low}, .after = {failing}});
    const Task last = submit(second, {.writes = {low}});
    EXPECT_TRUE(is_held(last));
    gate.open();
    last.wait();
  }
}

TEST_F(Scheduling, ARefusedChunkFailsItsCopyAndTheReloadAndLeaksNoStaging) {
  const Device device = mock_device();
  const Stream stream(device);
  const Tensor memory = allocate(Place::device, (16 << 20) + 1, device);
  for (const Place place : {Place::pinned, Place::pageable}) {
    const Tensor host = allocate(place, memory.bytes(), device);
    const std::weak_ptr<const void> owner = host.owner;
    // More rounds than the staging pool has blocks for.
    for (int round = 0; round < 5; ++round) {
      fail_a_mock_copy();
      const Task down = copy(host, memory, {.stream = stream});
      const Task up = copy(memory, host);
      for (const Task& task : {up, down}) {
        EXPECT_TRUE(throws(Kind::device, "mock:0: injected fault", [&] { task.wait(); }));
      }
      drain();
    }
    EXPECT_EQ(owner.use_count(), 1);
    EXPECT_NO_THROW(copy(host.slice(0, 0, 10), memory.slice(0, 0, 10)).wait());
  }
}

TEST_F(Scheduling, DroppedHandlesCancelNothingAndHoldsGoWhenTheWorkEnds) {
  for (const Device device : {Device(), mock_device()}) {
    auto memory = std::make_shared<int>();
    const std::weak_ptr<int> watched = memory;
    Gate gate(first);
    submit(Stream(device),
           {.after = {gate.task()}, .enqueue = [this](hr_stream) { ++runs; }, .holds = memory});
    memory.reset();
    EXPECT_FALSE(watched.expired());
    gate.open();
    drain();
    EXPECT_TRUE(watched.expired());
    EXPECT_EQ(runs.exchange(0), 1);
  }
}

TEST_F(Scheduling, AnOpMaySubmitMoreAndHoldTheLastHandleOfItsOwnStream) {
  {
    const Stream own;
    submit(own, {.run = [this, own] { submit(own, {.run = [this, own] { ++runs; }}); }});
  }
  drain();
  EXPECT_EQ(runs, 1);
}

TEST_F(Scheduling, ALongChainNeedsNeitherDeepRecursionNorAGrowingList) {
  constexpr int length = 20'000;
  Gate gate(first);
  const Task failing = submit(first, {.writes = {low}, .run = burn});
  Task last;
  for (int i = 0; i < length; ++i) {
    last = submit(i % 100 == 0 ? third : second, {.reads = {low}, .writes = {low}, .run = count});
  }
  EXPECT_EQ(conflicts({}, {low}).size(), 1U);
  gate.open();
  EXPECT_TRUE(fails_with_the_cause(last));
}

TEST_F(Scheduling, MisplacedWorkIsRefused) {
  EXPECT_TRUE(throws(Kind::invalid, "needs a host stream",
                     [&] { submit(Stream(mock_device()), {.run = count}); }));
  EXPECT_TRUE(throws(Kind::invalid, "no `enqueue`",
                     [&] { submit(first, {.enqueue = [](hr_stream) {}, .run = count}); }));
  EXPECT_TRUE(throws(Kind::invalid, "no streams to borrow", [] { Stream::borrow({}, nullptr); }));
}

// Steps that each mix a stretch of cells into another, so that any swap changes the result.
class Program {
 public:
  using Cells = std::array<std::uint64_t, 24>;

  explicit Program(std::uint64_t seed) : steps_(50) {
    Random random(seed);
    for (Step& step : steps_) {
      step = {random.below(20), random.below(5), random.below(20), random.below(5),
              random.below(4)};
    }
  }

  [[nodiscard]] Cells in_order() const {
    Cells cells{};
    for (const Step& step : steps_) step.apply(cells);
    return cells;
  }

  [[nodiscard]] Cells on_streams(bool declare_reads) const {
    const std::array streams{Stream(), Stream(), Stream(mock_device()), Stream(minimal_device())};
    Cells cells{};
    // Keeps a missing dependency from being a data race as well.
    std::mutex mutex;
    const auto range = [&](std::size_t first, std::size_t count) {
      const auto begin = reinterpret_cast<std::uintptr_t>(&cells[first]);
      return Range{begin, begin + (count * sizeof cells[0])};
    };
    std::vector<std::function<void()>> jobs;
    jobs.reserve(steps_.size());
    for (const Step& step : steps_) {
      auto& job = jobs.emplace_back([&] {
        std::unique_lock lock(mutex, std::defer_lock);
        if (!declare_reads) lock.lock();
        step.apply(cells);
      });
      // The mock devices' streams are the host's underneath.
      const auto enqueue = [&job](hr_stream handle) {
        const auto invoke = [](void* boxed) { (*static_cast<std::function<void()>*>(boxed))(); };
        Device().check(Device().backend().call(0, handle, invoke, &job));
      };
      submit(streams[step.stream], {.reads = {range(step.from, declare_reads ? step.reads : 0)},
                                    .writes = {range(step.to, step.writes)},
                                    .enqueue = enqueue});
    }
    drain();
    return cells;
  }

 private:
  struct Step {
    std::size_t from, reads, to, writes, stream;

    void apply(Cells& cells) const {
      std::uint64_t mixed = 1 + from + (100 * to);
      for (const std::uint64_t cell : std::span(cells).subspan(from, reads)) {
        mixed = (mixed * 31) + cell;
      }
      for (std::uint64_t& cell : std::span(cells).subspan(to, writes)) cell = (cell * 37) + mixed;
    }
  };

  std::vector<Step> steps_;
};

TEST(Reordering, RandomProgramsGiveWhatRunningInOrderGives) {
  for (std::uint64_t seed = 0; seed < 30; ++seed) {
    const ScopedEnv reorder("HEADRACE_REORDER", seed % 2 == 0 ? std::to_string(seed) : "");
    const Program program(seed);
    ASSERT_EQ(program.on_streams(true), program.in_order()) << "seed " << seed;
  }
}

TEST(Reordering, AMissingDeclarationIsExposed) {
  bool exposed = false;
  for (std::uint64_t seed = 0; seed < 30 && !exposed; ++seed) {
    const ScopedEnv reorder("HEADRACE_REORDER", std::to_string(seed));
    const Program program(seed);
    exposed = program.on_streams(false) != program.in_order();
  }
  EXPECT_TRUE(exposed);
}

TEST(Threads, ManyMaySubmitToTheSameStreamsAndMemory) {
  const std::array streams{Stream(), Stream(), Stream()};
  int total = 0;
  const auto add = [&](std::size_t offset) {
    for (std::size_t i = 0; i < 500; ++i) {
      const Task task = submit(streams[(i + offset) % streams.size()],
                               {.writes = {low}, .run = [&] { ++total; }});
      if (i % 50 == 0) task.wait();
    }
  };
  {
    std::array<std::jthread, 4> threads;
    for (std::size_t i = 0; i < threads.size(); ++i) threads[i] = std::jthread(add, i);
  }
  drain();
  EXPECT_EQ(total, 2000);
}

}  // namespace
}  // namespace headrace::test
