// What a program does on every device.
#include <atomic>
#include <stdexcept>

#include "headrace/headrace.h"
#include "support/programs.h"

namespace headrace::test {
namespace {

constexpr std::size_t bytes = 4096;
const RunOptions blocking{.blocking = true};

class Programs : public testing::Test {
 protected:
  Tensor noise_in(std::uint64_t seed, Place place = Place::device) const {
    Tensor tensor = allocate(place, bytes, device);
    fill(tensor, noise(bytes, seed));
    return tensor;
  }
  static testing::AssertionResult holds(const Tensor& tensor, std::uint64_t seed) {
    return same(contents(tensor), noise(bytes, seed));
  }
  [[nodiscard]] bool has_graphs() const { return device.backend().is_capturing != nullptr; }

  const Device device = test_device();
  Program program{device};
};

TEST_F(Programs, RandomOnesGiveWhatRunningInOrderDoes) {
  for (std::uint64_t seed = 0; seed < 8; ++seed) {
    SCOPED_TRACE(seed);
    RandomProgram random(seed, 24, device);
    Random choice(seed);
    const Stream named(device);
    Program built(device, choice.below(4));
    for (const auto& move : random.moves) {
      const Tensor dst = random.dst(move);
      const Tensor src = random.src(move);
      Declaration declared{.priority = choice.one_in(5) ? -1 : 0};
      if (choice.one_in(6)) declared.stream = named;
      if (choice.one_in(3)) {
        built.copy({&dst, 1}, {&src, 1}, declared);
        continue;
      }
      declared.reads = {src};
      declared.writes = {dst};
      const Program::Work own_call = [=](const Stream&) { copy(dst, src); };
      built.add(choice.one_in(3) ? own_call : kernel_copy(dst, src), declared);
    }
    built.run().wait();
    ASSERT_TRUE(random.has_run_once_more());
    const Graph graph = built.capture();
    ASSERT_TRUE(same(contents(random.buffer), random.expected));
    graph.replay(blocking);
    ASSERT_TRUE(random.has_run_once_more());
    graph.replay();
    built.run();
    graph.replay().wait();
    random.has_run_once_more(), random.has_run_once_more();
    ASSERT_TRUE(random.has_run_once_more());
  }
}

TEST_F(Programs, CopiesConcatsAndSplitsReplayOnNewData) {
  const Tensor in = noise_in(1, Place::pinned);
  const Tensor out = noise_in(2, Place::pinned);
  const Tensor uploaded = noise_in(3);
  const Tensor joined = noise_in(4);
  const Tensor pieces[] = {empty(DType::u8, {96}, device), empty(DType::u8, {4000}, device)};
  program.copy({&uploaded, 1}, {&in, 1});
  program.split(uploaded, pieces, 0);
  program.concat(pieces, 0, joined);
  program.copy({&out, 1}, {&joined, 1});
  const Graph graph = program.capture();
  EXPECT_TRUE(holds(out, 2));
  for (std::uint64_t seed = 5; seed < 8; ++seed) {
    fill(in, noise(bytes, seed));
    graph.replay().wait();
    EXPECT_TRUE(holds(out, seed));
  }
}

TEST_F(Programs, ARunIsOrderedWithOtherTasksOnItsMemoryAndItsStreams) {
  const Tensor a = noise_in(1);
  const Tensor b = noise_in(2);
  const Tensor c = noise_in(3);
  const Tensor d = noise_in(4);
  const Stream named(device);
  const Stream producer(device);
  program.add([=](const Stream&) { copy(c, b); }, {.reads = {b}, .writes = {c}, .stream = named});
  Gate gate(producer);
  copy(b, a, {producer});
  // On a device the call waits for what is still on the host.
  if (!device.is_host()) gate.open();
  const Task run = program.run();
  const Task later = copy(d, c);
  const Task mark = submit(named, {});
  EXPECT_TRUE(!device.is_host() || (is_held(run) && is_held(mark)));
  gate.open();
  later.wait();
  EXPECT_TRUE(holds(d, 1));
}

TEST_F(Programs, AGraphOutlivesItsProgramAndItsTensorsHandles) {
  const Tensor out = noise_in(1);
  std::weak_ptr<const void> memory;
  std::optional<Graph> graph;
  {
    const Tensor in = noise_in(2);
    memory = in.owner;
    Program brief(device);
    const auto through_a_temporary = [=, this](const Stream&) {
      const Tensor temporary = empty(DType::u8, in.shape, device);
      copy(temporary, in);
      copy(out, temporary);
    };
    brief.add(through_a_temporary, {.reads = {in}, .writes = {out}});
    graph = brief.capture();
    brief.add([](const Stream&) { FAIL() << "added after the capture"; });
  }
  const Task replay = graph->replay();
  graph.reset();
  replay.wait();
  EXPECT_TRUE(holds(out, 2));
  while (!memory.expired()) std::this_thread::yield();
}

TEST_F(Programs, AFailureSkipsOnlyWhatDependsOnIt) {
  const Tensor source = noise_in(1);
  const Tensor failed_output = noise_in(2);
  const Tensor downstream = noise_in(3);
  const Tensor apart = noise_in(4);
  std::atomic<bool> fails = true;
  const auto risky = [&](const Stream& stream) {
    if (fails) throw std::out_of_range("no luck");
    kernel_copy(failed_output, source)(stream);
  };
  program = Program(device, 1);
  program.add(risky, {.reads = {source}, .writes = {failed_output}, .avoids = {&fails}});
  program.copy({&downstream, 1}, {&failed_output, 1});
  program.copy({&apart, 1}, {&source, 1}, {.uses = {&fails}});
  EXPECT_THROW(program.run().wait(), std::out_of_range);
  EXPECT_TRUE(holds(downstream, 3));
  EXPECT_TRUE(holds(apart, 1));
  fails = false;
  program.run().wait();
  EXPECT_TRUE(holds(downstream, 1));
}

TEST_F(Programs, AFailureThatNobodyWaitedForIsThrownByTheNextRunWithItsName) {
  int runs = 0;
  const auto first_fails = [&](const Stream&) {
    if (runs++ == 0) throw Error(Kind::memory, "no room");
  };
  program.add(first_fails, {.name = "greedy"});
  program.run().settle();
  EXPECT_TRUE(throws(Kind::memory, "in 'greedy': no room", [&] { program.run(); }));
  program.run().wait();
  EXPECT_EQ(runs, 2);
}

TEST_F(Programs, AWaitInsideAnOperationCompletes) {
  const Tensor in = noise_in(1);
  const Tensor out = noise_in(2, Place::pageable);
  const auto waits = [&](const Stream& stream) {
    copy(out, in).wait();
    stream.synchronize();
    EXPECT_TRUE(same({static_cast<std::byte*>(out.data), bytes}, noise(bytes, 1)));
  };
  program.add(waits, {.reads = {in}, .writes = {out}});
  program.run().wait();
}

TEST_F(Programs, AnOperationOnHostMemoryAloneSeesWhatWasCopiedThere) {
  const Tensor in = noise_in(1);
  const Tensor out = noise_in(2, Place::pinned);
  Bytes seen;
  program.copy({&out, 1}, {&in, 1});
  const auto* data = static_cast<std::byte*>(out.data);
  program.add([&](const Stream&) { seen.assign(data, data + bytes); }, {.reads = {out}});
  program.run().wait();
  EXPECT_TRUE(same(seen, noise(bytes, 1)));
}

TEST_F(Programs, OneRunsInsideAnotherButNotInsideItself) {
  const Tensor in = noise_in(1);
  const Tensor out = noise_in(2);
  Program inner(device);
  inner.add([=](const Stream&) { copy(out, in); }, {.reads = {in}, .writes = {out}});
  program.add([&](const Stream&) { inner.run(); }, {.reads = {in}, .writes = {out}});
  program.capture().replay().wait();
  EXPECT_TRUE(holds(out, 1));
  program.add([&](const Stream&) { program.run(); });
  EXPECT_TRUE(throws(Kind::invalid, "its own program", [&] { program.run().wait(); }));
}

TEST_F(Programs, WhatCannotBeCapturedIsRefusedByNameAndNothingIsHarmed) {
  if (!has_graphs()) GTEST_SKIP() << "a replay is a run";
  const Tensor in = noise_in(1);
  const Tensor out = noise_in(2);
  const Tensor pageable = noise_in(3, Place::pageable);
  const Stream named(device);
  Program other(device);
  const std::pair<const char*, Program::Work> cases[] = {
      {"pin the host's tensor", [&](const Stream&) { copy(pageable, in); }},
      {"host cannot wait", [&](const Stream&) { copy(out, in).wait(); }},
      {"host wait for a stream", [&](const Stream& stream) { stream.synchronize(); }},
      {"inside", [&](const Stream&) { other.capture(); }}};
  for (const auto& [remedy, work] : cases) {
    Program refused(device);
    refused.add(kernel_copy(out, in), {.reads = {in}, .writes = {out}});
    refused.add(work, {{in}, {out, pageable}, {}, {}, {}, named, 0, "culprit"});
    EXPECT_TRUE(throws(Kind::invalid, "in 'culprit'", [&] { refused.capture(); }));
    EXPECT_TRUE(throws(Kind::invalid, remedy, [&] { refused.capture(); }));
    EXPECT_TRUE(holds(out, 2));
    EXPECT_TRUE(holds(pageable, 3));
  }
  program.copy({&out, 1}, {&in, 1}, {.stream = named});
  program.capture().replay().wait();
  EXPECT_TRUE(holds(out, 1));
}

TEST_F(Programs, BadOperationsAreRefusedWhenTheyAreAdded) {
  const Tensor tensor = noise_in(1);
  const auto nothing = [](const Stream&) {};
  EXPECT_TRUE(throws(Kind::invalid, "earlier", [&] { program.add(nothing, {.after = {0}}); }));
  EXPECT_TRUE(throws(Kind::invalid, "no work", [&] { program.add(nullptr); }));
  EXPECT_TRUE(throws(Kind::invalid, "overlap", [&] { program.copy({&tensor, 1}, {&tensor, 1}); }));
  const Device other = device == mock_device() ? minimal_device() : mock_device();
  EXPECT_TRUE(throws(Kind::invalid, "cannot run on a stream",
                     [&] { program.add(nothing, {.stream = Stream(other)}); }));
  EXPECT_TRUE(throws(Kind::invalid, "has a tensor on",
                     [&] { program.add(nothing, {.reads = {empty(DType::u8, {1}, other)}}); }));
  program.capture().replay().wait();
}

TEST_F(Programs, GraphvizShowsEventsAndKeepsNamesAsText) {
  const auto nothing = [](const Stream&) {};
  program.add(nothing, {.name = "a\"]; evil [\\N&lt;\n"});
  program.add(nothing);
  program.add(nothing, {.after = {0, 1}});
  const std::string drawn = program.graphviz();
  EXPECT_NE(drawn.find(R"(op0 [label="a\"]; evil [\\N&amp;lt;\n"];)"), std::string::npos) << drawn;
  EXPECT_NE(drawn.find("op0 -> op2;"), std::string::npos) << drawn;
  EXPECT_NE(drawn.find("op1 -> op2 [style=dashed];"), std::string::npos) << drawn;
}

}  // namespace
}  // namespace headrace::test
