// How the library behaves towards the driver, and when the driver does not behave.
#include <atomic>
#include <csignal>
#include <future>
#include <set>
#include <thread>
#include <tuple>

#include "base/errors.h"
#include "cuda/driver.h"
#include "headrace/transfer.h"
#include "runtime/builtin_backends.h"
#include "sim/fresh.h"

namespace headrace::test {
namespace {

using cuda::address_of;
using cuda::driver;

constexpr std::size_t small = 5000;

// The calling thread's context and capture mode.
std::pair<cuda::Handle, int> thread_state() {
  cuda::Handle context = nullptr;
  int mode = 0;
  driver().CtxGetCurrent(&context);
  driver().ThreadExchangeStreamCaptureMode(&mode);
  const int found = mode;
  driver().ThreadExchangeStreamCaptureMode(&mode);
  return {context, found};
}

// As a framework would.
void make_current(int device) {
  cuda::Handle context = nullptr;
  driver().DevicePrimaryCtxRetain(&context, device);
  driver().CtxPushCurrent(context);
}

TEST(Start, AMachineWithoutDevicesHasNoneAndSaysWhy) {
  const ScopedEnv none("HEADRACE_SIM_DEVICES", "0");
  on_fresh_driver([] {
    EXPECT_EQ(Device::count("cuda"), 0);
    EXPECT_TRUE(throws(Kind::device, "cuInit gave error 100", [] { gpu(); }));
  });
}

TEST(Start, OnlyADeviceThatIsUsedGetsAContextAndItsKernelsAndOnlyOnce) {
  on_fresh_driver([] {
    EXPECT_EQ(Device::count("cuda"), 2);
    EXPECT_EQ(hr_sim_calls("cuDevicePrimaryCtxRetain"), 0U);
    std::vector<std::jthread> threads(4);
    for (std::jthread& thread : threads) thread = std::jthread([] { Stream(gpu()).synchronize(); });
    threads.clear();
    for (const char* call : {"cuInit", "cuDevicePrimaryCtxRetain", "cuModuleLoadData"}) {
      EXPECT_EQ(hr_sim_calls(call), 1U) << call;
    }
  });
}

TEST(Start, AQueryLoadsNoKernelsAndSoDoesNotWaitForTheDevice) {
  on_fresh_driver([] {
    hr_sim_close_gate(0, nullptr);
    std::int32_t pinned = 1;
    gpu().check(gpu().backend().is_pinned(0, &pinned, 1, &pinned));
    EXPECT_EQ(pinned, 0);
  });
}

TEST(Start, KernelsThatCannotBeLoadedAreReportedWithARemedy) {
  const ScopedEnv no_nvrtc("HEADRACE_NVRTC", "/dev/null");
  on_fresh_driver([] {
    hr_sim_fail("cuModuleLoadData", 1, 222);
    testing::internal::CaptureStderr();
    const Stream stream(gpu());
    const std::string printed = testing::internal::GetCapturedStderr();
    for (const char* words : {"gave error 222", "there is no NVRTC", "set HEADRACE_NVRTC"}) {
      EXPECT_NE(printed.find(words), std::string::npos) << printed;
    }
  });
}

TEST(Calls, LeaveTheThreadsContextAndCaptureModeAsTheyWere) {
  on_fresh_driver([] {
    for (const int frameworks_device : {1, 0}) {
      make_current(frameworks_device);
      const auto before = thread_state();
      const Moved moved = offload(noise_in(Place::device, small, 1));
      moved.task.wait();
      EXPECT_TRUE(throws(Kind::memory, "cuMemAlloc", [] { empty(DType::u8, {1L << 50}, gpu()); }));
      EXPECT_EQ(thread_state(), before);
    }
  });
}

TEST(Calls, AReloadCanFollowTheStreamOfAnotherDeviceThatFillsItsSource) {
  on_fresh_driver([] {
    const Tensor source = noise_in(Place::pinned, small, 1);
    const Tensor back = allocate(Place::device, small, gpu(0));
    const Stream other = Stream::borrow(gpu(1), nullptr);
    submit(other, {}).wait();
    hr_sim_close_gate(1, nullptr);
    const Task task = copy(back, source, {.follows = {legacy_stream(), other}});
    fill(source, noise(small, 2));
    EXPECT_FALSE(task.wait_for(std::chrono::milliseconds(20)));
    hr_sim_open_gates();
    task.wait();
    EXPECT_TRUE(same(contents(back), noise(small, 2)));
  });
}

TEST(Calls, PinnedMeansWithinOneRegistrationWhoeverMadeIt) {
  on_fresh_driver([] {
    const auto is_pinned = [](const void* data, std::size_t bytes) {
      std::int32_t pinned = 0;
      gpu().check(cuda_backend.is_pinned(0, data, bytes, &pinned));
      return pinned != 0;
    };
    alignas(4096) static std::byte pages[2][4096];
    for (auto& page : pages) gpu().check(cuda_backend.pin(0, page, sizeof page));
    EXPECT_TRUE(is_pinned(&pages[1][1], 4095));
    EXPECT_FALSE(is_pinned(&pages[0][1], 4096));
    EXPECT_FALSE(is_pinned(allocate(Place::device, small, gpu()).data, small));

    make_current(0);
    void* frameworks = nullptr;
    driver().MemHostAlloc(&frameworks, small, cuda::host_portable);
    EXPECT_TRUE(is_pinned(frameworks, small));
    EXPECT_FALSE(is_pinned(frameworks, small + 1));
  });
}

// The other tests count on the simulator to notice these.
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

// Streams, events and graphs straight from the driver, on device 0.
struct Raw {
  Raw() { make_current(0); }

  cuda::Handle stream(int priority = 0, unsigned flags = cuda::stream_non_blocking) const {
    cuda::Handle made = nullptr;
    cu.StreamCreateWithPriority(&made, flags, priority);
    return made;
  }
  cuda::Handle record(cuda::Handle on) const {
    cuda::Handle event = nullptr;
    cu.EventCreate(&event, cuda::event_blocking_sync);
    cu.EventRecord(event, on);
    return event;
  }
  void follow(cuda::Handle later, cuda::Handle earlier) const {
    cu.StreamWaitEvent(later, record(earlier), 0);
  }
  cuda::Result end(cuda::Handle origin) const {
    cuda::Handle graph = nullptr;
    return cu.StreamEndCapture.unchecked(origin, &graph);
  }

  const cuda::Driver& cu = driver();
};

void count(void* counter) { ++*static_cast<std::atomic<int>*>(counter); }

hr_graph capture(hr_stream origin, const std::function<void()>& body) {
  hr_graph graph = nullptr;
  gpu().check(cuda_backend.capture_begin(0, origin));
  body();
  gpu().check(cuda_backend.capture_end(0, origin, &graph));
  return graph;
}

TEST(Capture, TheLegacyStreamIsRefusedWithoutBreakingABlockingStreamsCapture) {
  on_fresh_driver([] {
    const Raw raw;
    const Tensor memory = allocate(Place::device, 2, gpu());
    const auto refuses = [](hr_status status) {
      return throws(Kind::device, "the default stream cannot", [&] { gpu().check(status); });
    };
    EXPECT_TRUE(refuses(cuda_backend.capture_begin(0, nullptr)));
    hr_event event = raw.record(nullptr);
    hr_sim_begin_capture(0, raw.stream(0, 0));
    std::int32_t capturing = 0;
    EXPECT_TRUE(refuses(cuda_backend.is_capturing(0, nullptr, &capturing)));
    EXPECT_TRUE(refuses(cuda_backend.event_record(0, event, nullptr)));
    EXPECT_TRUE(refuses(cuda_backend.stream_wait(0, nullptr, event)));
    EXPECT_TRUE(refuses(cuda_backend.copy(0, nullptr, HR_WITHIN_DEVICE, memory.data,
                                          memory.slice(0, 1, 2).data, 1)));
    EXPECT_TRUE(hr_sim_end_capture());
  });
}

TEST(Capture, AFrameworksGraphKeepsWhatIsRetainedUntilItsLastReplayHasEnded) {
  on_fresh_driver([] {
    hr_stream stream = Raw().stream();
    std::atomic<int> runs = 0;
    std::atomic<int> releases = 0;
    hr_sim_begin_capture(0, stream);
    gpu().check(cuda_backend.capture_retain(0, stream, count, &releases));
    EXPECT_TRUE(hr_sim_launch(0, stream, count, &runs));
    hr_graph graph = hr_sim_end_capture_as_graph();
    hr_sim_close_gate(0, stream);
    EXPECT_TRUE(hr_sim_replay(0, graph, stream));
    // Another stream's replay waits for that one.
    const Stream other(gpu());
    EXPECT_TRUE(hr_sim_replay(0, graph, other.handle()));
    hr_sim_destroy_graph(graph);
    EXPECT_TRUE(is_held(submit(other, {})));
    EXPECT_EQ(runs + releases, 0);
    hr_sim_open_gates();
    while (releases == 0) std::this_thread::yield();
    EXPECT_EQ(runs, 2);
  });
}

TEST(Capture, AFailedCallNeitherReleasesNorLeavesTheStreamCapturing) {
  on_fresh_driver([] {
    const Stream stream(gpu());
    std::atomic<int> releases = 0;
    int retained = 0;
    for (const char* call :
         {"cuStreamGetCaptureInfo", "cuUserObjectCreate", "cuGraphRetainUserObject",
          "cuStreamEndCapture", "cuGraphInstantiateWithFlags", "cuGraphUpload", "cuGraphDestroy"}) {
      SCOPED_TRACE(call);
      gpu().check(cuda_backend.capture_begin(0, stream.handle()));
      fail_call(call);
      hr_graph graph = nullptr;
      const bool kept = cuda_backend.capture_retain(0, stream.handle(), count, &releases) == HR_OK;
      const bool ended = cuda_backend.capture_end(0, stream.handle(), &graph) == HR_OK;
      EXPECT_NE(kept, ended);
      if (ended) gpu().check(cuda_backend.graph_destroy(0, graph));
      retained += kept;
      while (releases < retained) std::this_thread::yield();
      EXPECT_EQ(releases, retained);
      stream.synchronize();
    }
  });
}

TEST(Capture, KernelsKeepTheirStreamsPriorities) {
  on_fresh_driver([] {
    const Raw raw;
    hr_stream origin = raw.stream(-1);
    hr_stream urgent = raw.stream(-100);
    std::atomic<int> runs = 0;
    const auto fork_and_join = [&] {
      raw.follow(urgent, origin);
      for (hr_stream each : {origin, urgent}) hr_sim_launch(0, each, count, &runs);
      raw.follow(origin, urgent);
    };
    const auto priorities = [&](hr_graph graph) {
      gpu().check(cuda_backend.graph_launch(0, graph, nullptr));
      std::vector<std::int32_t> all(hr_sim_replayed_priorities(nullptr, 0));
      hr_sim_replayed_priorities(all.data(), all.size());
      return all;
    };
    EXPECT_EQ(priorities(capture(origin, fork_and_join)), (std::vector{-1, -5}));
    hr_sim_begin_capture(0, origin);
    fork_and_join();
    EXPECT_EQ(priorities(hr_sim_end_capture_as_graph()), (std::vector{0, 0}));
    legacy_stream().synchronize();
    EXPECT_EQ(runs, 4);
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
