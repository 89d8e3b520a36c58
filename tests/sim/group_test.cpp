// Groups on a simulated collective library when a rank, or the library, does not behave. Rank r has
// GPU r. NcclGroup is for libraries with NCCL's ABI.
#include <barrier>
#include <latch>
#include <mutex>
#include <thread>

#include "base/errors.h"
#include "headrace/transfer.h"
#include "sim/fresh.h"
#include "support/ranks.h"

namespace headrace::test {
namespace {

using namespace std::chrono_literals;
using Ints = std::vector<std::int32_t>;

constexpr auto sum = Reduction::sum;
const CallOptions blocking{.blocking = true};

Device gpu_of(const Group& group) { return gpu(group.rank()); }

Tensor ones(const Group& group, std::size_t count = 6) {
  return vector_of(Ints(count, 1), gpu_of(group));
}

// The first call waits for all ranks, and makes the connections for those like it.
void warm_up(const Group& group) {
  group.all_reduce(ones(group), sum, blocking);
  group.barrier();
}

testing::AssertionResult blames(std::string_view words, const Task& task) {
  return throws(Kind::ranks, words, [&] { task.wait(); });
}

// Every communicator must be freed in the end.
void with_collective_library(const std::function<void()>& body) {
  const ScopedEnv devices("HEADRACE_SIM_DEVICES", "3");
  on_fresh_driver([&] {
    body();
    hr_sim_open_gates();
    while (hr_sim_communicators() > 0) std::this_thread::sleep_for(1ms);
  });
}

void on_gpus(int size, const RankBody& body, const GroupOptions& options = {}) {
  with_collective_library([&] { on_ranks(size, body, options); });
}

TEST(GpuGroup, ACallAfterTheFirstWaitsForNeitherTheDeviceNorOtherRanks) {
  std::latch queued(1);
  on_gpus(2, [&](const Group& group) {
    warm_up(group);
    const Tensor tensor = ones(group);
    const Tensor strided{tensor.data, DType::i32, {3}, {8}, tensor.device, tensor.owner};
    const Stream callers = Stream::borrow(gpu_of(group), nullptr);
    group.rank() == 0 ? hr_sim_close_gate(0, nullptr) : queued.wait();
    const Task tasks[] = {group.all_reduce(tensor, sum, {.order = {.follows = {callers}}}),
                          group.all_reduce(strided, sum, {.order = {.stream = callers}}),
                          group.all_reduce(tensor)};
    tasks[2].wait_on(callers);
    if (group.rank() == 0) {
      queued.count_down();
      for (const Task& task : tasks) EXPECT_TRUE(is_held(task) && !task.done());
      hr_sim_open_gates();
    }
    callers.synchronize();
    EXPECT_EQ(values_of<std::int32_t>(tensor), (Ints{8, 4, 8, 4, 8, 4}));
  });
}

// Rank 1 enters the collective only after rank 0's copy, so a wait for the device would deadlock.
TEST(GpuGroup, AKernelsFirstLaunchDoesNotWaitForARunningCollective) {
  std::latch copied(1);
  on_gpus(2, [&](const Group& group) {
    warm_up(group);
    const Tensor tensor = ones(group);
    const Tensor from = ones(group);
    const Tensor to = ones(group, 3);
    if (group.rank() == 1) copied.wait();
    const Task collective = group.all_reduce(tensor);
    copy(to, {from.data, DType::i32, {3}, {8}, from.device, from.owner}).wait();
    if (group.rank() == 0) copied.count_down();
    collective.wait();
  });
}

TEST(GpuGroup, AWaitForConnectionsDoesNotHoldUpTheThreadThatFreedTheCall) {
  std::latch went_on(1);
  on_gpus(2, [&](const Group& group) {
    warm_up(group);
    const Tensor tensor = ones(group);
    if (group.rank() == 1) went_on.wait();
    const Stream producer;
    Gate gate(producer);
    submit(producer, {.writes = {tensor.range()}});
    const Task task = group.all_to_all(tensor, tensor);
    gate.open();
    producer.synchronize();
    if (group.rank() == 0) went_on.count_down();
    task.wait();
  });
}

TEST(GpuGroup, ALateRankIsNamedOnAllRanksAndWhatReadsTheResultFailsToo) {
  std::latch given_up(2);
  on_gpus(3, [&](const Group& group) {
    warm_up(group);
    const Tensor tensor = ones(group);
    if (group.rank() == 1) given_up.wait();
    const Task task = group.all_reduce(tensor, sum, {.timeout = group.rank() == 0 ? 30ms : 100s});
    const Moved result = offload(tensor);
    EXPECT_TRUE(blames("rank 1 did not come to all_reduce", result.task));
    EXPECT_TRUE(blames("rank 1 did not come to all_reduce", task));
    EXPECT_TRUE(throws(Kind::ranks, "rank 1 did not come", [&] { group.all_reduce(tensor); }));
    if (group.rank() != 1) given_up.count_down();
  });
}

TEST(GpuGroup, ARankThatLeftIsNamedWhateverTheOthersAreWaitingFor) {
  const RankBody calls[] = {
      [](const Group& group) { group.all_reduce(ones(group)).wait(); },
      [](const Group& group) { group.all_to_all(ones(group), ones(group)).wait(); },
      [](const Group& group) { group.all_reduce(ones(group), Reduction::bit_or).wait(); },
      [](const Group& group) { group.receive(ones(group), 2).wait(); }};
  with_collective_library([&] {
    for (const bool warm : {false, true}) {
      for (const RankBody& call : calls) {
        on_ranks(3, [&](const Group& group) {
          if (warm) warm_up(group);
          if (group.rank() == 2) return;
          EXPECT_TRUE(throws(Kind::ranks, "rank 2 left the group", [&] { call(group); }));
        });
      }
    }
  });
}

TEST(GpuGroup, RanksThatDisagreeAllHearBothSidesAndGetNoResult) {
  using Stray = std::function<Task(const Group&, const Tensor&)>;
  const std::pair<std::string, Stray> strays[] = {
      {"all_reduce(sum) of I32[5]",
       [](const Group& group, const Tensor& ints) {
         return group.all_reduce(ints.slice(0, 0, 5));
       }},
      {"all_reduce(sum) of F32[6]",
       [](const Group& group, Tensor ints) {
         ints.dtype = DType::f32;
         return group.all_reduce(ints);
       }},
      {"all_reduce(max)",
       [](const Group& group, const Tensor& ints) {
         return group.all_reduce(ints, Reduction::max);
       }},
      {"all_reduce(bor)",
       [](const Group& group, const Tensor& ints) {
         return group.all_reduce(ints, Reduction::bit_or);
       }},
      // This one waits on the host, for connections that the others never ask for.
      {"all_to_all",
       [](const Group& group, const Tensor& ints) { return group.all_to_all(ints, ints); }}};
  with_collective_library([&] {
    for (const auto& stray : strays) {
      on_ranks(3, [&](const Group& group) {
        warm_up(group);
        const Tensor tensor = ones(group);
        const Task task =
            group.rank() == 1 ? stray.second(group, tensor) : group.all_reduce(tensor);
        const Moved result = offload(tensor);
        EXPECT_TRUE(blames("the ranks disagree", result.task));
        EXPECT_TRUE(blames("rank 1 called " + stray.first, task));
        EXPECT_TRUE(blames("ranks 0 and 2 called all_reduce(sum) of I32[6]", task));
      });
    }
  });
}

TEST(GpuGroup, AMessageOfTheWrongSizeFailsBothEnds) {
  on_gpus(2, [](const Group& group) {
    EXPECT_TRUE(blames(
        "rank 0 sent 3 elements of I32 from a device",
        group.rank() == 0 ? group.send(ones(group, 3), 1) : group.receive(ones(group, 4), 0)));
  });
}

// Every rank lists its send first.
void pass_round_the_ring(const Group& group, const CallOptions& options = {}) {
  const int last = (group.rank() + group.size() - 1) % group.size();
  const Message sends[] = {
      {vector_of(Ints(6, group.rank()), gpu_of(group)), (group.rank() + 1) % group.size()}};
  const Message receives[] = {{vector_of(Ints(6, -1), gpu_of(group)), last}};
  group.batch_send_receive(sends, receives, options).wait();
  EXPECT_EQ(values_of<std::int32_t>(receives[0].tensor), Ints(6, last));
  group.barrier();
}

TEST(GpuGroup, ABatchEndsOnAHardwareQueueWhereLoneSendsWouldBlockEachOther) {
  for (const int size : {2, 3}) {
    on_gpus(size, [&](const Group& group) {
      pass_round_the_ring(group, {.order = {.stream = Stream(gpu_of(group))}, .timeout = 20s});
      if (gpu().copy_blocks()) return;  // each message is then launched by a thread of its own
      hr_sim_share_hardware_queue();
      pass_round_the_ring(group, {.timeout = 20s});
      if (size > 2) return;
      const Tensor in = ones(group);
      const Tensor out = ones(group);
      const Task sent = group.send(in, 1 - group.rank(), 0, {.timeout = 200ms});
      EXPECT_THROW(group.receive(out, 1 - group.rank()).wait(), Error);
      EXPECT_THROW(sent.wait(), Error);
    });
  }
}

// As in PyTorch's pipeline schedules.
TEST(GpuGroup, ABatchNeedsOnlyItsPeersAndMatchesTheirLoneMessages) {
  with_collective_library([] {
    for (const int batcher : {0, 1}) {
      on_ranks(3, [&](const Group& group) {
        const Message sends[] = {{ones(group), 1 - group.rank()}};
        const Message receives[] = {{vector_of(Ints(6), gpu_of(group)), 1 - group.rank()}};
        if (group.rank() == batcher) {
          group.batch_send_receive(sends, receives, blocking);
        } else if (group.rank() < 2) {
          group.receive(receives[0].tensor, batcher, 0, blocking);
          group.send(receives[0].tensor, batcher, 0, blocking);
        }
        EXPECT_EQ(values_of<std::int32_t>(receives[0].tensor), Ints(6, group.rank() < 2 ? 1 : 0));
        group.barrier();
      });
    }
  });
}

TEST(NcclGroup, ACapturedBatchEndsThoughItsKernelsRunInTurn) {
  std::mutex capturing;
  on_gpus(2, [&](const Group& group) {
    pass_round_the_ring(group);
    const Stream own(gpu_of(group));
    const Message sends[] = {{ones(group), 1 - group.rank()}};
    const Message receives[] = {{vector_of(Ints(6), gpu_of(group)), 1 - group.rank()}};
    group.barrier();
    std::unique_lock lock(capturing);
    hr_sim_begin_capture(group.rank(), own.handle());
    group.batch_send_receive(sends, receives,
                             {.order = {.stream = Stream::borrow(gpu_of(group), own.handle())}});
    hr_graph graph = hr_sim_end_capture_as_graph();
    lock.unlock();
    group.barrier();
    EXPECT_TRUE(hr_sim_replay(group.rank(), graph, own.handle()));
    own.synchronize();
    EXPECT_EQ(values_of<std::int32_t>(receives[0].tensor), Ints(6, 1));
    hr_sim_destroy_graph(graph);
  });
}

// What a framework's allocator does once Python has let go of a call's tensors.
TEST(GpuGroup, MemoryMayBeReusedOnAStreamThatHasBeenOrderedAfterTheCall) {
  on_gpus(2, [](const Group& group) {
    warm_up(group);
    const Device device = gpu_of(group);
    const Stream callers = Stream::borrow(device, nullptr);
    const Tensor block = ones(group);
    const Tensor packed{block.data, DType::i32, {3}, {8}, device, block.owner};
    const Tensor next_owners = vector_of(Ints(6, 3), device);
    const auto copy_on_callers = [&](const Tensor& to, const Tensor& from) {
      device.check(device.backend().copy(device.index(), nullptr, HR_WITHIN_DEVICE, to.data,
                                         from.data, from.bytes()));
    };
    const std::tuple<Tensor, Reduction, Ints> calls[] = {
        {block, sum, Ints(6, 6)},
        {packed, sum, {6, 3, 6, 3, 6, 3}},
        {block, Reduction::bit_xor, Ints(6, 0)}};  // through the host
    std::vector<std::pair<Tensor, Ints>> results;
    for (const Order& order : {Order{.follows = {callers}}, Order{callers, {callers}}}) {
      for (const auto& [tensor, reduction, expected] : calls) {
        results.emplace_back(ones(group), expected);
        copy_on_callers(block, next_owners);
        const Task task = group.all_reduce(tensor, reduction, {.order = order});
        if (!order.stream) task.wait_on(callers);
        copy_on_callers(results.back().first, block);
      }
    }
    callers.synchronize();
    for (const auto& [seen, expected] : results) EXPECT_EQ(values_of<std::int32_t>(seen), expected);
    group.barrier();
  });
}

TEST(GpuGroup, ASumThatAnAbortedKernelFedIsNoSuccess) {
  std::barrier together(2);
  on_gpus(2, [&](const Group& group) {
    warm_up(group);
    const Tensor tensor = ones(group);
    const Stream callers = Stream::borrow(gpu_of(group), nullptr);
    if (group.rank() == 0) hr_sim_close_gate(0, nullptr);
    const Task task = group.all_reduce(tensor, sum, {.order = {.stream = callers}});
    together.arrive_and_wait();
    if (group.rank() == 0) {
      hr_sim_break_network(0, vendor().collective_error);
      while (hr_sim_communicators() == 2) std::this_thread::yield();
      hr_sim_open_gates();
    }
    EXPECT_TRUE(throws(group.rank() == 0 ? Kind::device : Kind::ranks, vendor().network_failure,
                       [&] { task.wait(); }));
  });
}

TEST(GpuGroup, ACallThatIsLeftOutIsNotMistakenForTheNext) {
  on_gpus(2, [](const Group& group) {
    warm_up(group);
    const Tensor tensor = ones(group);
    const Tensor next = ones(group);
    Task producer;
    if (group.rank() == 0) {
      producer = submit(Stream(), {.writes = {tensor.range()},
                                   .run = [] { throw Error(Kind::device, "no data"); }});
    }
    const Task task = group.all_reduce(tensor);
    EXPECT_THROW(group.all_reduce(next).wait(), Error);
    EXPECT_THROW(task.wait(), Error);
  });
}

TEST(GpuGroup, AnInterruptEndsAWaitForConnectionsAndMayCloseTheGroup) {
  static thread_local const Group* interrupted = nullptr;
  std::latch given_up(1);
  const auto body = [&](const Group& group) {
    warm_up(group);
    group.rank() == 0 ? void(interrupted = &group) : given_up.wait();
    EXPECT_TRUE(throws(Kind::ranks, "rank 0 has left",
                       [&] { group.all_to_all(ones(group), ones(group)).wait(); }));
    if (group.rank() == 0) given_up.count_down();
  };
  on_gpus(2, body, {.interrupt = [] {
            if (interrupted != nullptr) std::exchange(interrupted, nullptr)->close();
          }});
}

TEST(GpuGroup, ARefusedCallCountsForNothing) {
  on_gpus(2, [](const Group& group) {
    const Tensor tensor = ones(group);
    const Tensor shifted =
        Tensor::over(static_cast<std::byte*>(tensor.data) + 1, DType::i32, {2}, tensor.device);
    const Stream own(gpu_of(group));
    const Stream callers = Stream::borrow(gpu_of(group), own.handle());
    // As the first call, and then while one that ran on that stream may be pending.
    for (int round = 0; round < 2; ++round) {
      if (group.rank() == 0) {
        EXPECT_TRUE(throws(Kind::invalid, "aligned", [&] { group.all_reduce(shifted); }));
        EXPECT_TRUE(
            throws(Kind::invalid, "name its sender", [&] { group.receive(tensor, any_rank); }));
        hr_sim_begin_capture(0, own.handle());
        for (const Order& order : {Order{.stream = callers}, Order{.follows = {callers}}}) {
          const auto refuses = [](const char* why, const std::function<void()>& call) {
            return throws(Kind::invalid, why, call);
          };
          EXPECT_TRUE(refuses("blocking", [&] { group.all_reduce(tensor, sum, {true, order}); }));
          EXPECT_TRUE(refuses(round == 0 ? "once before" : "made on the host", [&] {
            group.all_reduce(tensor, Reduction::bit_or, {.order = order});
          }));
          EXPECT_TRUE(refuses("once before", [&] { group.send(tensor, 1, 0, {.order = order}); }));
        }
      }
      group.all_reduce(tensor);
      EXPECT_TRUE(group.rank() != 0 || hr_sim_end_capture());
      group.all_reduce(tensor, sum, {.order = {.stream = callers}});
    }
    group.barrier();
    EXPECT_EQ(values_of<std::int32_t>(tensor), Ints(6, 16));
  });
}

TEST(NcclGroup, NcclReducesWhatItCanAndTheHostTheRest) {
  on_gpus(2, [](const Group& group) {
    const auto expect = [&]<typename T>(DType dtype, Reduction reduction, bool by_nccl,
                                        const std::vector<T>& first, const std::vector<T>& second,
                                        const std::vector<T>& result) {
      const Tensor tensor = vector_of(group.rank() == 0 ? first : second, gpu_of(group), dtype);
      const std::uint64_t before = hr_sim_calls("ncclAllReduce");
      group.barrier();
      group.all_reduce(tensor, reduction, blocking);
      EXPECT_EQ(values_of<T>(tensor), result) << name_of(dtype);
      EXPECT_EQ(hr_sim_calls("ncclAllReduce") > before, by_nccl) << name_of(dtype);
      group.barrier();
    };
    using Halves = std::vector<std::uint16_t>;
    using Flags = std::vector<std::uint8_t>;
    expect(DType::c64, Reduction::average, true, std::vector{1.F, 2.F}, {3, 6}, {2, 4});
    expect(DType::c64, Reduction::product, false, std::vector{0.F, 1.F}, {0, 1}, {-1, 0});
    expect(DType::c32, sum, true, Halves{0x3C00, 0xC000}, {0x3C00, 0x3C00}, {0x4000, 0xBC00});
    expect(DType::boolean, sum, true, Flags{0, 0, 1}, {0, 1, 1}, {0, 1, 1});
    expect(DType::boolean, Reduction::bit_and, true, Flags{0, 0, 1}, {0, 1, 1}, {0, 0, 1});
    expect(DType::boolean, Reduction::bit_xor, false, Flags{0, 0, 1}, {0, 1, 1}, {0, 1, 0});
    expect(DType::i8, Reduction::min, true, Flags{0xFF}, {1}, {0xFF});
    expect(DType::u32, Reduction::min, true, Ints{-1}, {1}, {1});
    expect(DType::u8, Reduction::average, false, Flags{200}, {202}, {201});
    expect(DType::i16, sum, false, Halves{255}, {1}, {256});
  });
}

// Makes each call of the library's that a group makes before it closes, and checks each result.
void make_every_call(const Group& group) {
  const Tensor whole = ones(group, 2);
  const Tensor part = ones(group, 1);
  const auto gives = [](const Task& task, const Tensor& tensor, const Ints& values) {
    task.wait();
    EXPECT_EQ(values_of<std::int32_t>(tensor), values);
  };
  const bool first = group.rank() == 0;
  gives(group.all_reduce(whole), whole, {2, 2});
  gives(group.reduce_scatter(part, whole), part, {4});
  gives(group.reduce(part, 0), part, {first ? 8 : 4});
  gives(group.all_gather(whole, part), whole, {8, 4});
  gives(group.all_to_all(whole, whole), whole, first ? Ints{8, 8} : Ints{4, 4});
  gives(group.broadcast(part, 1), part, {4});
  gives(first ? group.send(whole, 1) : group.receive(whole, 0), whole, {8, 8});
  group.barrier();
}

TEST(GpuGroup, AFailureOfAnyCallReachesEveryRankWithItsCause) {
  for (const std::string& call : vendor().collective_calls) {
    with_collective_library([&] {
      // Polls are countless, so the first few stand for the rest.
      for (std::uint64_t nth = 1, happened = 1; happened != 0 && nth <= 6; ++nth) {
        std::atomic<int> told = 0;
        hr_sim_fail(call.c_str(), nth, vendor().collective_error);
        on_ranks(2, [&](const Group& group) {
          try {
            make_every_call(group);
          } catch (const Error& error) {
            const std::string cause = call + vendor().collective_failure;
            EXPECT_NE(std::string(error.what()).find(cause), std::string::npos) << error.what();
            ++told;
          }
        });
        happened = static_cast<std::uint64_t>(hr_sim_disarm());
        EXPECT_TRUE(happened != 0 || nth > 1) << call;
        EXPECT_EQ(told, happened != 0 ? 2 : 0) << call << " number " << nth;
      }
    });
  }
}

TEST(NcclGroup, ACommunicatorIsAbortedOnlyIfItCannotBeFinalized) {
  with_collective_library([] {
    hr_sim_fail("ncclCommFinalize", 1, vendor().collective_error);
    on_ranks(2, warm_up);
    while (hr_sim_communicators() > 0) std::this_thread::yield();
    EXPECT_EQ(hr_sim_calls("ncclCommAbort"), 1U);
    EXPECT_EQ(hr_sim_calls("ncclCommDestroy"), 1U);
  });
}

TEST(NcclGroup, ClosingDoesNotWaitForTheDeviceAndExitWaitsForTheRelease) {
  with_collective_library([] {
    ASSERT_EQ(std::atexit([] { _exit(hr_sim_calls("ncclCommDestroy") == 1 ? 0 : 2); }), 0);
    const Tensor tensor = vector_of(Ints(1), gpu());
    on_ranks(1, [&](const Group& group) {
      group.all_reduce(tensor).wait();
      hr_sim_close_gate(0, nullptr);
    });
    drain();
    hr_sim_open_gates();
    std::exit(1);  // NOLINT(concurrency-mt-unsafe): as a program would
  });
}

}  // namespace
}  // namespace headrace::test
