// How the library behaves towards the driver, and when the driver does not behave.
#include <atomic>
#include <thread>

#include "cuda/driver.h"
#include "headrace/transfer.h"
#include "runtime/builtin_backends.h"
#include "sim/cuda/raw_driver.h"
#include "sim/fresh.h"

namespace headrace::test {
namespace {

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

}  // namespace
}  // namespace headrace::test
