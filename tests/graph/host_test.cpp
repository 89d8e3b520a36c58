// What is particular to programs on the host.
#include <atomic>
#include <barrier>
#include <cstdlib>
#include <new>
#include <thread>

#include "headrace/headrace.h"
#include "runtime/race_check.h"
#include "support/programs.h"
#include "support/ranks.h"

#ifndef HEADRACE_SANITIZED
namespace {
std::atomic<std::size_t> allocations = 0;
}

[[gnu::noinline]] void* operator new(std::size_t bytes) {
  ++allocations;
  if (void* data = std::malloc(bytes)) return data;
  throw std::bad_alloc();
}
[[gnu::noinline]] void operator delete(void* data) noexcept { std::free(data); }
[[gnu::noinline]] void operator delete(void* data, std::size_t) noexcept { std::free(data); }
#else
namespace {
const std::size_t allocations = 0;
}
#endif

namespace headrace::test {
namespace {

using namespace std::chrono_literals;
using Ints = std::vector<std::int32_t>;

TEST(HostProgram, IndependentOperationsRunAtOnceOnAsManyThreadsAsAsked) {
  std::barrier together(3);
  std::atomic<int> passed = 0;
  Program program({}, 3);
  for (int i = 0; i < 3; ++i) {
    program.add([&](const Stream&) {
      together.arrive_and_wait();
      std::this_thread::sleep_for(100us);
      ++passed;
    });
  }
  const Graph graph = program.capture();
  EXPECT_EQ(passed, 0);
  for (int replay = 0; replay < 20; ++replay) graph.replay({.blocking = replay % 2 == 0}).wait();
  EXPECT_EQ(passed, 60);
}

TEST(HostProgram, TheMoreUrgentOfTwoGoesFirst) {
  Ints order;
  Program program({}, 1);
  for (const int priority : {0, 1, -1}) {
    program.add([&, priority](const Stream&) { order.push_back(priority); },
                {.priority = priority});
  }
  program.run().wait();
  EXPECT_EQ(order, (Ints{-1, 0, 1}));
}

TEST(HostProgram, TinyStepsAndLongOnesMayAlternate) {
  std::atomic<bool> is_slow = false;
  std::vector<std::int32_t> counts(4);
  Program program;
  for (std::size_t i = 0; i < 400; ++i) {
    const auto count = [&, i](const Stream&) {
      if (is_slow && i % 100 == 0) std::this_thread::sleep_for(200us);
      ++counts[i % 4];
    };
    program.add(count, {.writes = {Tensor::over(&counts[i % 4], DType::i32, {1})}});
  }
  const Graph graph = program.capture();
  const int replays = std::getenv("HEADRACE_REORDER") != nullptr ? 2 : 60;
  for (int replay = 0; replay < replays; ++replay) {
    is_slow = replay % 6 > 3;
    graph.replay().wait();
  }
  EXPECT_EQ(counts, Ints(4, 100 * replays));
}

TEST(HostProgram, AReplayAllocatesNothingButItsTask) {
  if (sanitized || RaceCheck::is_on()) GTEST_SKIP() << "allocations cannot be counted";
  // In a child, since a failure anywhere in the process makes every later call look for conflicts.
  const auto body = [] {
    const auto made_by = [](std::size_t operations, const RunOptions& options) {
      const RandomProgram random(1, operations, {});
      Program program;
      for (const auto& move : random.moves) {
        const Tensor ends[] = {random.dst(move), random.src(move)};
        program.copy({&ends[0], 1}, {&ends[1], 1});
      }
      const Graph graph = program.capture();
      const std::size_t before = allocations;
      for (int replay = 0; replay < 3; ++replay) graph.replay(options).wait();
      return (allocations - before) / 3;
    };
    const ScopedEnv in_order("HEADRACE_REORDER", "");
    EXPECT_EQ(made_by(1, {.blocking = true}) + made_by(500, {.blocking = true}), 0U);
    EXPECT_LT(made_by(500, {}), 30U);
  };
  EXPECT_EQ(in_child(body), 0);
}

TEST(HostProgram, ABriefRunIsMadeByItsCallerAndStillFailsThroughItsTask) {
  if (sanitized || RaceCheck::is_on()) GTEST_SKIP() << "no run is brief, or none is inline";
  const auto body = [] {
    const ScopedEnv in_order("HEADRACE_REORDER", "");
    std::thread::id runner;
    bool fails = false;
    Program program;
    program.add([&](const Stream&) {
      runner = std::this_thread::get_id();
      if (fails) throw std::out_of_range("no luck");
    });
    while (runner != std::this_thread::get_id()) program.run().wait();
    program.run({.never_inline = true}).wait();
    EXPECT_NE(runner, std::this_thread::get_id());
    fails = true;
    const Task task = program.run();
    EXPECT_THROW(task.wait(), std::out_of_range);
  };
  EXPECT_EQ(in_child(body), 0);
}

TEST(HostProgram, AWaitForWhatFollowsTheRunThrows) {
  const Tensor a = vector_of(Ints{1}, {});
  const Tensor b = vector_of(Ints{2}, {});
  const Tensor c = vector_of(Ints{3}, {});
  std::promise<Task> later;
  Program program;
  const auto waits = [&](const Stream&) {
    const Task task = later.get_future().get();
    EXPECT_TRUE(throws(Kind::invalid, "work that follows it", [&] { task.wait(); }));
    copy(b, a).wait();  // though that one is ahead of it on the same side stream
  };
  program.add(waits, {.reads = {a}, .writes = {b}});
  const Task run = program.run();
  const Task task = copy(c, b);
  later.set_value(task);
  run.wait();
  task.wait();
  EXPECT_EQ(values_of<std::int32_t>(c), Ints{1});
}

TEST(HostProgram, AnUndeclaredResourceIsReportedUnlessItsUsersAreOrdered) {
  const int resource = 0;
  const auto uses = [&](const Stream&) { note_use(&resource, "the dice", "declare them"); };
  Program program;
  program.add(uses, {.name = "first"});
  program.add(uses, {.after = {0}, .name = "second"});
  program.run().wait();
  program.add(uses, {.name = "third"});
  EXPECT_TRUE(throws(Kind::invalid, "both use the dice", [&] { program.run().wait(); }));
}

TEST(HostProgram, CollectivesKeepTheirOrderAmongThemselvesAndWithTheCallersOwn) {
  on_ranks(2, [](const Group& group) {
    const Tensor tensors[] = {vector_of(Ints{1}, {}), vector_of(Ints{10}, {}),
                              vector_of(Ints{100}, {})};
    Program program;
    for (const std::size_t i : {0U, 1U}) {
      const auto reduces = [&, i](const Stream&) {
        if (std::cmp_equal(group.rank(), i)) std::this_thread::sleep_for(1ms);
        group.all_reduce(tensors[i], Reduction::sum, {.blocking = i == 0});
      };
      program.add(reduces, {.writes = {tensors[i]}, .uses = {group.resource()}});
    }
    const Graph graph = program.capture();
    for (int replay = 0; replay < 3; ++replay) {
      graph.replay();
      group.all_reduce(tensors[2]);
    }
    group.barrier();
    EXPECT_EQ(values_of<std::int32_t>(tensors[0]), Ints{8});
    EXPECT_EQ(values_of<std::int32_t>(tensors[1]), Ints{80});
    EXPECT_EQ(values_of<std::int32_t>(tensors[2]), Ints{800});
  });
}

TEST(HostProgram, AForkedChildRunsAProgramButNotItsParentsGraph) {
  if (under_tsan) GTEST_SKIP() << "it cannot follow a child that starts threads";
  std::atomic<int> calls = 0;
  Program program;
  for (int i = 0; i < 2; ++i) program.add([&](const Stream&) { ++calls; });
  const Graph graph = program.capture();
  graph.replay().wait();
  const auto body = [&] {
    EXPECT_TRUE(throws(Kind::invalid, "parent process", [&] { graph.replay(); }));
    program.run().wait();
    EXPECT_EQ(calls, 4);
  };
  EXPECT_EQ(in_child(body), 0);
}

}  // namespace
}  // namespace headrace::test
