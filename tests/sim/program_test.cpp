// Programs and captures, where only the simulated driver can show what happened.
#include <latch>
#include <thread>

#include "base/errors.h"
#include "headrace/headrace.h"
#include "sim/fresh.h"
#include "support/programs.h"
#include "support/ranks.h"

namespace headrace::test {
namespace {

using namespace std::chrono_literals;
using Ints = std::vector<std::int32_t>;

constexpr std::size_t tensor_bytes = 4096;

// Two halves of `out` are filled side by side, from a tensor that is filled first.
struct Diamond {
  Diamond() {
    const auto half = [](const Tensor& whole, std::int64_t i) {
      return whole.slice(0, i * 2048, (i + 1) * 2048);
    };
    program.add(kernel_copy(middle, in), {.reads = {in}, .writes = {middle}});
    for (const std::int64_t i : {0, 1}) {
      program.add(kernel_copy(half(out, i), half(middle, i)),
                  {.reads = {middle}, .writes = {half(out, i)}});
    }
  }

  testing::AssertionResult carries(std::uint64_t seed, const std::function<Task()>& start) const {
    fill(in, noise(tensor_bytes, seed));
    start().wait();
    return same(contents(out), noise(tensor_bytes, seed));
  }

  Tensor in = noise_in(Place::device, tensor_bytes, 1);
  Tensor middle = noise_in(Place::device, tensor_bytes, 2);
  Tensor out = noise_in(Place::device, tensor_bytes, 3);
  Program program{gpu()};
};

TEST(GpuProgram, AReplayIsOneLaunchAndWaitsForNothing) {
  on_fresh_driver([] {
    Diamond diamond;
    const RunOptions options{.follows = {legacy_stream()}};
    const Graph graph = diamond.program.capture(options);
    const std::uint64_t copies = calls_of(vendor().copy);
    hr_sim_close_gate(0, nullptr);
    const Task replay = graph.replay(options);
    EXPECT_EQ(calls_of(vendor().graph_launch), 1U);
    EXPECT_EQ(calls_of(vendor().copy), copies);
    const Task run = diamond.program.run(options);
    EXPECT_TRUE(is_held(replay) && is_held(run));
    hr_sim_open_gates();
    legacy_stream().synchronize();
    EXPECT_TRUE(replay.done() && run.done());
    EXPECT_TRUE(diamond.carries(4, [&] { return graph.replay(); }));
  });
}

TEST(GpuProgram, AGraphWithoutOneOfItsEventsGivesAWrongResult) {
  on_fresh_driver([] {
    const Tensor in = noise_in(Place::device, tensor_bytes, 1);
    const Tensor middle = noise_in(Place::device, tensor_bytes, 2);
    const Tensor out = noise_in(Place::device, tensor_bytes, 3);
    const auto wrong_replays = [&](bool drops) {
      const Stream second(gpu());
      Program program(gpu());
      program.add([](const Stream&) {}, {.stream = second});
      const auto produce = [&](const Stream& stream) {
        kernel_copy(middle, in)(stream);
        hr_sim_drop_wait(drops ? 1 : 0);
      };
      program.add(produce, {.reads = {in}, .writes = {middle}});
      program.add(kernel_copy(out, middle), {.reads = {middle}, .writes = {out}, .stream = second});
      // So that the first stream is still joined.
      program.add([](const Stream&) {}, {.reads = {middle}});
      const Graph graph = program.capture();
      int wrong = 0;
      for (std::uint64_t seed = 10; seed < 30; ++seed) {
        fill(in, noise(tensor_bytes, seed));
        graph.replay().wait();
        wrong += same(contents(out), noise(tensor_bytes, seed)) ? 0 : 1;
      }
      return wrong;
    };
    EXPECT_EQ(wrong_replays(false), 0);
    EXPECT_GT(wrong_replays(true), 0);
  });
}

TEST(GraphPriorities, AGraphKeepsPrioritiesEvenBesideTheDefaultStream) {
  on_fresh_driver([] {
    const auto kernel = [](const Stream& stream) {
      ASSERT_TRUE(hr_sim_launch(0, stream.handle(), [](void*) {}, nullptr));
    };
    Program program(gpu());
    program.add(kernel, {.priority = -2});
    program.add(kernel, {.stream = legacy_stream()});
    program.add(kernel, {.stream = Stream(gpu(), -1)});
    program.capture().replay().wait();
    Ints priorities(3);
    ASSERT_EQ(hr_sim_replayed_priorities(priorities.data(), priorities.size()), 3U);
    EXPECT_EQ(priorities, (Ints{-2, 0, -1}));
  });
}

TEST(GpuProgram, AnyFailedDriverCallLeavesTheStreamsUsable) {
  on_fresh_driver([] {
    Diamond diamond;
    std::uint64_t seed = 10;
    for (const std::string& call : vendor().graph_calls) {
      fail_each(call,
                [&] { std::ignore = attempt([&] { diamond.program.capture().replay().wait(); }); });
      const Graph graph = diamond.program.capture();
      EXPECT_TRUE(diamond.carries(++seed, [&] { return graph.replay(); })) << call;
    }
  });
}

TEST(ForeignCapture, TakesCopiesAndProgramsAndKeepsTheirMemory) {
  on_fresh_driver([] {
    Diamond diamond;
    const Stream own(gpu());
    const Stream callers = Stream::borrow(gpu(), own.handle());
    const Order order{.follows = {callers}};
    const Tensor pinned = noise_in(Place::pinned, tensor_bytes, 4);
    const Tensor pageable = noise_in(Place::pageable, tensor_bytes, 5);
    const Graph ours = diamond.program.capture();

    hr_sim_begin_capture(0, own.handle());
    std::weak_ptr<const void> dropped;
    {
      const Moved up = reload(pinned, gpu(), order);
      dropped = up.tensor.owner;
      up.task.wait_on(callers);
      EXPECT_FALSE(up.task.done());
      EXPECT_TRUE(throws(Kind::invalid, "host cannot wait", [&] { up.task.wait(); }));
      copy(diamond.in, up.tensor, {Stream(gpu()), {callers}});
    }
    diamond.program.run({.follows = {callers}});
    const Moved down = offload(diamond.out, order);
    EXPECT_TRUE(throws(Kind::invalid, "pageable", [&] { copy(pageable, diamond.out, order); }));
    EXPECT_TRUE(
        throws(Kind::invalid, "replay of another", [&] { ours.replay({.follows = {callers}}); }));
    EXPECT_TRUE(throws(Kind::invalid, "inside another",
                       [&] { diamond.program.capture({.follows = {callers}}); }));
    EXPECT_TRUE(throws(Kind::invalid, "capturing", [&] { callers.synchronize(); }));
    const Moved beside = offload(diamond.middle);
    beside.task.wait_on(callers);
    EXPECT_TRUE(same(contents(beside.tensor), noise(tensor_bytes, 2)));
    hr_graph graph = hr_sim_end_capture_as_graph();
    ASSERT_NE(graph, nullptr);

    for (std::uint64_t seed = 6; seed < 12; ++seed) {
      fill(pinned, noise(tensor_bytes, seed));
      ASSERT_TRUE(hr_sim_replay(0, graph, own.handle()));
      callers.synchronize();
      EXPECT_TRUE(same(contents(down.tensor), noise(tensor_bytes, seed)));
    }
    hr_sim_destroy_graph(graph);
    while (!dropped.expired()) std::this_thread::sleep_for(1ms);
  });
}

void on_two_gpus(const RankBody& body, const GroupOptions& options = {}) {
  on_fresh_driver([&] {
    on_ranks(2, body, options);
    while (hr_sim_communicators() > 0) std::this_thread::sleep_for(1ms);
  });
}

Graph summing(const Group& group, const Tensor& tensor) {
  Program program(tensor.device);
  program.add([=](const Stream&) { group.all_reduce(tensor); },
              {.writes = {tensor}, .uses = {group.resource()}});
  return program.capture();
}

TEST(GpuProgram, CollectivesAreReplayedInLineWithTheOthers) {
  on_two_gpus([](const Group& group) {
    const Tensor tensor = vector_of(Ints(6, 1), gpu(group.rank()));
    const Graph graph =
        summing(group, {tensor.data, DType::i32, {3}, {8}, tensor.device, tensor.owner});
    EXPECT_EQ(values_of<std::int32_t>(tensor), Ints(6, 1));
    for (int round = 0; round < 3; ++round) {
      graph.replay();
      group.all_reduce(tensor);
    }
    group.barrier();
    EXPECT_EQ(values_of<std::int32_t>(tensor), (Ints{64, 8, 64, 8, 64, 8}));
  });
}

TEST(GpuProgram, ARankThatDoesNotReplayIsNamed) {
  std::latch given_up(1);
  const auto body = [&](const Group& group) {
    const Tensor tensor = vector_of(Ints(6, 1), gpu(group.rank()));
    const Graph graph = summing(group, tensor);
    if (group.rank() == 1) {
      group.close();
      return given_up.wait();
    }
    EXPECT_TRUE(throws(Kind::ranks, "rank 1", [&] { graph.replay().wait(); }));
    given_up.count_down();
  };
  on_two_gpus(body);
}

}  // namespace
}  // namespace headrace::test
