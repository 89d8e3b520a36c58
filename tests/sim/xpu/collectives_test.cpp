// The engine for tables of collectives, on the BKCL plug-in. Rank r has XPU r.
#include <dlfcn.h>

#include <latch>
#include <thread>

#include "base/errors.h"
#include "comm/table/table_engine_factory.h"
#include "headrace/reducer.h"
#include "sim/fresh.h"
#include "support/ranks.h"

namespace headrace::test {
namespace {

using Floats = std::vector<float>;

const CallOptions waited{.blocking = true};

hr_collectives bkcl_table() {
  void* entry = dlsym(dlopen(HEADRACE_BKCL_PLUGIN, RTLD_NOW), "headrace_collectives");
  return *reinterpret_cast<decltype(&headrace_collectives)>(entry)();
}

void on_xpus(int size, const RankBody& body, const std::function<void()>& prepare = [] {}) {
  const ScopedEnv devices("HEADRACE_SIM_DEVICES", "3");
  on_fresh_driver([&] {
    prepare();
    on_ranks(size, body);
  });
}

TEST(CollectivesTable, OneThatCannotBeUsedIsRefusedWithTheReason) {
  on_fresh_driver([] {
    const auto refuses = [](const char* words, void (*spoil)(hr_collectives&)) {
      hr_collectives table = bkcl_table();
      spoil(table);
      return throws(Kind::invalid, words, [&] { table_engine_factory(table); });
    };
    EXPECT_TRUE(refuses("too old", [](auto& table) { table.abi = 0; }));
    EXPECT_TRUE(refuses("too new", [](auto& table) { ++table.abi; }));
    EXPECT_TRUE(refuses("too short", [](auto& table) { table.size = 48; }));
    EXPECT_TRUE(refuses("lacks `abort`", [](auto& table) { table.abort = nullptr; }));
    EXPECT_TRUE(refuses("lacks `reduce`", [](auto& table) { table.reduce = nullptr; }));
    EXPECT_TRUE(throws(Kind::device, "libheadrace_mock_collectives.so",
                       [] { plugin_engine_factory(mock_device()); }));
  });
}

TEST(CollectivesTable, WhatItLeavesOutIsBuiltFromTheRest) {
  const auto body = [](const Group& group) {
    const auto me = static_cast<float>(group.rank());
    const Tensor whole = vector_of(Floats(3), gpu(group.rank()));
    const Tensor part = vector_of(Floats{3 * me}, gpu(group.rank()));
    group.all_gather(whole, part, waited);
    EXPECT_EQ(values_of<float>(whole), (Floats{0, 3, 6}));
    group.reduce_scatter(part, whole, Reduction::average, waited);
    EXPECT_EQ(values_of<float>(part), Floats{3 * me});
    group.broadcast(part, 1, waited);
    EXPECT_EQ(values_of<float>(part), Floats{3});
    EXPECT_EQ(calls_of("bkcl_all_gather") + calls_of("bkcl_reduce_scatter"), 0U);
  };
  for (const std::size_t size :
       {offsetof(hr_collectives, broadcast), offsetof(hr_collectives, reduce_scatter)}) {
    on_xpus(3, body, [size] {
      hr_collectives table = bkcl_table();
      table.all_gather = nullptr;
      table.size = size;
      register_engine_factory("xpu", table_engine_factory(table));
    });
  }
}

TEST(Bkcl, ReducesWhatItCanBeMadeToAndTheHostTheRest) {
  on_xpus(2, [](const Group& group) {
    const auto expect = [&]<typename T>(DType dtype, Reduction reduction, std::uint64_t calls,
                                        const std::vector<T>& first, const std::vector<T>& second,
                                        const std::vector<T>& result) {
      const Tensor tensor = vector_of(group.rank() == 0 ? first : second, gpu(group.rank()), dtype);
      const std::uint64_t before = calls_of("bkcl_all_reduce");
      group.barrier();
      group.all_reduce(tensor, reduction, waited);
      EXPECT_EQ(values_of<T>(tensor), result) << name_of(dtype);
      EXPECT_EQ(calls_of("bkcl_all_reduce") - before, 2 * calls) << name_of(dtype);
      group.barrier();
    };
    using enum Reduction;
    using Halves = std::vector<std::uint16_t>;
    using Words = std::vector<std::uint32_t>;
    using Octets = std::vector<std::uint8_t>;
    expect(DType::f32, average, 2, Floats(3000, 1), Floats(3000, 4), Floats(3000, 2.5));
    expect(DType::c128, average, 2, std::vector{1.0, 2.0}, {3, 6}, {2, 4});
    expect(DType::bf16, average, 2, Halves{0x3F80}, {0x4040}, {0x4000});
    expect(DType::f16, average, 0, Halves{0x7BFF}, {0x7BFF}, {0x7BFF});
    expect(DType::f32, max, 0, Words{0}, {0x7FC00000}, {0x7FC00000});
    expect(DType::i8, sum, 1, Octets{0xFF}, {3}, {2});
    expect(DType::i8, min, 0, Octets{0xFF}, {1}, {0xFF});
    expect(DType::u32, product, 1, Words{0x80000001}, {2}, {2});
    expect(DType::boolean, sum, 1, Octets{0, 0, 1}, {0, 1, 1}, {0, 1, 1});
    expect(DType::u8, average, 0, Octets{200}, {203}, {201});
  });
}

TEST(Bkcl, ARankThatCannotConnectFreesTheOthersWithItsCause) {
  const auto body = [](const Group& group) {
    const auto failure = attempt(
        [&] { group.all_reduce(vector_of(Floats(1), gpu(group.rank())), Reduction::sum, waited); });
    EXPECT_TRUE(std::ranges::any_of(std::array{Kind::device, Kind::ranks}, [&](Kind kind) -> bool {
      return failure &&
             throws(kind, "bkcl_init_rank gave error 2", [&] { std::rethrow_exception(failure); });
    }));
  };
  on_xpus(2, body, [] { fail_call("bkcl_init_rank", 2, vendor().collective_error); });
}

TEST(Bkcl, AContextIsAbortedOnlyIfItCannotBeDestroyed) {
  on_fresh_driver([] {
    fail_call("bkcl_destroy_context", 1, vendor().collective_error);
    on_ranks(2, [](const Group& group) {
      group.all_reduce(vector_of(Floats(1), gpu(group.rank())), Reduction::sum, waited);
    });
    while (hr_sim_communicators() > 0) std::this_thread::yield();
    EXPECT_EQ(calls_of("bkcl_comm_abort"), 1U);
  });
}

TEST(Bkcl, BackwardIsNotHeldUpByTheAveraging) {
  on_xpus(2, [](const Group& group) {
    const Device device = gpu(group.rank());
    const Stream backward = Stream::borrow(device, nullptr);
    const Tensor gradient = vector_of(Floats(40, group.rank() == 0 ? 1 : 3), device);
    Reducer reducer(group, {{"weight", gradient}});
    for (const bool is_busy : {false, false, true}) {
      if (is_busy) hr_sim_close_gate(group.rank(), nullptr);
      const bool has_started = !reducer.ready(0, gradient, backward).empty();
      EXPECT_TRUE(has_started || !is_busy);
      hr_sim_open_gates();
      reducer.finish({&backward, 1});
      backward.synchronize();
      EXPECT_EQ(values_of<float>(reducer.place(0).view), Floats(40, 2));
    }
  });
}

TEST(Bkcl, ARankThatLeftIsNamedWhileAStridedCallWaitsOnTheCallersStream) {
  std::latch connected(2);
  on_xpus(2, [&](const Group& group) {
    const Tensor tensor = vector_of(Floats(10'000), gpu(group.rank()));
    group.all_reduce(tensor, Reduction::sum, waited);
    group.barrier();
    connected.arrive_and_wait();
    if (group.rank() == 1) return;
    const Tensor turned{tensor.data, DType::f32, {100, 100}, {4, 400}, tensor.device, tensor.owner};
    EXPECT_TRUE(throws(Kind::ranks, "rank 1 left the group", [&] {
      group.all_reduce(turned, Reduction::sum, {.order = {.stream = legacy_stream()}}).wait();
    }));
  });
}

}  // namespace
}  // namespace headrace::test
