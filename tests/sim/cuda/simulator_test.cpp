// The simulated CUDA driver notices each misuse, which the library's tests rely on.
#include <atomic>
#include <csignal>
#include <future>
#include <set>
#include <thread>
#include <tuple>

#include "base/errors.h"
#include "cuda/driver.h"
#include "runtime/builtin_backends.h"
#include "sim/cuda/raw_driver.h"
#include "sim/fresh.h"

namespace headrace::test {
namespace {

using cuda::address_of;
using cuda::driver;

TEST(Simulator, CountsEachBrokenRule) {
  on_fresh_driver([] {
    const Tensor memory = allocate(Place::device, 8192, gpu());
    const cuda::Address there = address_of(memory.data);
    const cuda::Driver& cu = driver();
    hr_sim_tolerate_violations();
    const auto broken = [](const std::function<void()>& misuse) {
      const std::uint64_t before = hr_sim_violations();
      std::ignore = attempt(misuse);
      return hr_sim_violations() - before;
    };
    EXPECT_EQ(broken([&] { cu.StreamSynchronize(nullptr); }), 1U) << "no context";
    make_current(0);

    alignas(4096) static std::byte pages[2][4096];
    EXPECT_EQ(broken([&] { cu.MemcpyAsync(address_of(pages), there, 1, nullptr); }), 1U);
    EXPECT_EQ(pages[0][0], std::byte{0xCD}) << "a pageable copy has ended when it returns";
    for (auto& page : pages) cu.MemHostRegister(page, sizeof page, cuda::host_portable);
    EXPECT_EQ(broken([&] { cu.MemcpyAsync(address_of(pages), there, 8192, nullptr); }), 1U);

    cuda::Handle event = nullptr;
    cu.EventCreate(&event, cuda::event_blocking_sync);
    EXPECT_EQ(broken([&] { cu.StreamWaitEvent(nullptr, event, 0); }), 1U);
    hr_sim_close_gate(0, nullptr);
    cu.MemcpyAsync(address_of(pages), there, 4096, nullptr);
    cu.EventRecord(event, nullptr);
    EXPECT_EQ(broken([&] { cu.EventRecord(event, nullptr); }), 1U);
    EXPECT_EQ(broken([&] { cu.MemFree(there); }), 1U);
    EXPECT_EQ(broken([&] { cu.MemHostUnregister(pages); }), 1U);

    cuda::Handle blocking = nullptr;
    cu.StreamCreateWithPriority(&blocking, 0, 0);
    EXPECT_TRUE(is_held(submit(Stream::borrow(gpu(), blocking), {})));
    hr_sim_open_gates();
    drain();
    hr_sim_begin_capture(0, blocking);
    EXPECT_EQ(broken([&] { cu.EventQuery(event); }), 1U);
    EXPECT_FALSE(hr_sim_end_capture());
    EXPECT_EQ(in_child([&] { EXPECT_EQ(broken([&] { cu.EventQuery(event); }), 1U); }), 0);
  });
}

TEST(Simulator, AReplayKeepsItsEdgesAndShowsOneThatIsMissing) {
  on_fresh_driver([] {
    const Raw raw;
    hr_stream origin = raw.stream();
    hr_stream side = raw.stream();
    const Tensor cell = allocate(Place::device, 1, gpu());
    const auto write_one = [](void* at) { *static_cast<char*>(hr_sim_bytes_at(at)) = 1; };
    const auto write_two = [](void* at) { *static_cast<char*>(hr_sim_bytes_at(at)) = 2; };
    const auto outcomes = [&] {
      hr_graph graph = capture(origin, [&] {
        raw.follow(side, origin);
        hr_sim_launch(0, origin, write_one, cell.data);
        raw.follow(side, origin);
        hr_sim_launch(0, side, write_two, cell.data);
        raw.follow(origin, side);
      });
      std::set<int> seen;
      for (int round = 0; round < 30; ++round) {
        raw.cu.GraphLaunch(graph, origin);
        raw.cu.StreamSynchronize(origin);
        seen.insert(static_cast<int>(contents(cell)[0]));
      }
      return seen;
    };
    EXPECT_EQ(outcomes(), std::set{2});
    hr_sim_drop_wait(2);
    EXPECT_EQ(outcomes(), (std::set{1, 2}));
  });
}

TEST(Simulator, EachMistakeInACaptureHasItsCodeAndInvalidatesIt) {
  on_fresh_driver([] {
    const Tensor memory = allocate(Place::device, 1, gpu());
    const Raw raw;
    const cuda::Driver& cu = raw.cu;
    hr_stream origin = raw.stream(0, 0);
    hr_stream side = raw.stream();
    hr_event outside = raw.record(side);
    char pageable = 0;
    const auto relaxed = [&](const auto& call, cuda::Handle argument) {
      int mode = cuda::capture_mode_relaxed;
      cu.ThreadExchangeStreamCaptureMode(&mode);
      const cuda::Result result = call.unchecked(argument);
      cu.ThreadExchangeStreamCaptureMode(&mode);
      return result;
    };
    hr_sim_tolerate_violations();
    const std::pair<cuda::Result, std::function<cuda::Result()>> mistakes[] = {
        {900, [&] { return relaxed(cu.StreamSynchronize, origin); }},
        {900, [&] { return cu.EventQuery.unchecked(outside); }},
        {900, [&] { return cu.MemFreeAsync.unchecked(address_of(memory.data), origin); }},
        {900,
         [&] {
           return cu.MemcpyAsync.unchecked(address_of(&pageable), address_of(memory.data), 1,
                                           origin);
         }},
        {902,
         [&] {
           cu.StreamBeginCapture(side, cuda::capture_mode_relaxed);
           const cuda::Result result = cu.StreamWaitEvent.unchecked(origin, raw.record(side), 0);
           EXPECT_EQ(raw.end(side), 901);
           return result;
         }},
        {903,
         [&] {
           raw.follow(side, origin);
           return raw.end(side);
         }},
        {905, [&] { return cu.StreamWaitEvent.unchecked(origin, outside, 0); }},
        {906, [&] { return cu.StreamWaitEvent.unchecked(nullptr, outside, 0); }},
        {907, [&] { return relaxed(cu.EventQuery, raw.record(origin)); }},
        {908,
         [&] { return std::async(std::launch::async, [&] { return Raw().end(origin); }).get(); }},
    };
    for (const auto& [code, mistake] : mistakes) {
      SCOPED_TRACE(code);
      const std::uint64_t before = hr_sim_violations();
      cu.StreamBeginCapture(origin, 0);
      EXPECT_EQ(mistake(), code);
      EXPECT_EQ(hr_sim_violations() - before, 1U);
      std::int32_t capturing = 0;
      gpu().check(cuda_backend.is_capturing(0, origin, &capturing));
      EXPECT_EQ(capturing, 1);
      EXPECT_EQ(cu.StreamWaitEvent.unchecked(origin, outside, 0), 901);
      EXPECT_EQ(raw.end(origin), 901);
      for (hr_stream each : {origin, side}) cu.StreamSynchronize(each);
    }

    cu.StreamBeginCapture(origin, 0);
    raw.follow(side, origin);
    hr_sim_launch(0, side, count, nullptr);
    EXPECT_EQ(raw.end(origin), 904);
  });
}

TEST(Simulator, AGraphClaimsItsMemoryOnlyWhileItRunsAndCannotRunWithoutIt) {
  on_fresh_driver([] {
    const Raw raw;
    hr_stream stream = raw.stream();
    const Tensor memory = allocate(Place::device, 1, gpu());
    alignas(4096) static std::byte page[4096];
    raw.cu.MemHostRegister(page, sizeof page, cuda::host_portable);
    hr_graph graph = capture(
        stream, [&] { raw.cu.MemcpyAsync(address_of(page), address_of(memory.data), 1, stream); });
    hr_sim_tolerate_violations();
    hr_sim_close_gate(0, stream);
    EXPECT_TRUE(hr_sim_replay(0, graph, stream));
    EXPECT_NE(raw.cu.MemHostUnregister.unchecked(page), cuda::result::success);
    hr_sim_open_gates();
    raw.cu.StreamSynchronize(stream);
    raw.cu.MemHostUnregister(page);
    EXPECT_FALSE(hr_sim_replay(0, graph, stream));
    EXPECT_EQ(hr_sim_violations(), 2U);
  });
}

TEST(Simulator, AUserObjectsDestructorMayNotCallTheDriver) {
  on_fresh_driver([] {
    const Raw raw;
    const auto call_driver = [](void* result) {
      *static_cast<std::atomic<int>*>(result) = driver().Init.unchecked(0);
    };
    std::atomic<int> result = -1;
    cuda::Handle object = nullptr;
    hr_sim_tolerate_violations();
    raw.cu.UserObjectCreate(&object, &result, call_driver, 1, cuda::user_object_no_destructor_sync);
    raw.cu.UserObjectRelease(object, 1);
    while (result < 0) std::this_thread::yield();
    EXPECT_EQ(hr_sim_violations(), 1U);
  });
}

TEST(Simulator, FreeingWaitsForTheDevice) {
  on_fresh_driver([] {
    Tensor memory = allocate(Place::device, 1, gpu());
    hr_sim_close_gate(0, nullptr);
    EXPECT_TRUE(is_held(submit(Stream(), {.run = [&] { memory = {}; }})));
    hr_sim_open_gates();
    drain();
  });
}

TEST(Simulator, EndsAProcessThatBreaksARuleOrReadsDeviceMemory) {
  EXPECT_EQ(in_child([] { driver().StreamSynchronize(nullptr); }), -SIGABRT);
  EXPECT_EQ(in_child([] {
              const Tensor memory = allocate(Place::device, 1, gpu());
              ASSERT_NE(std::signal(SIGSEGV, SIG_DFL), SIG_ERR);  // and not a sanitizer's handler
              EXPECT_EQ(*static_cast<volatile char*>(memory.data), 0);
            }),
            -SIGSEGV);
}

}  // namespace
}  // namespace headrace::test
