// Where HIP differs from CUDA.
#include <dlfcn.h>

#include <filesystem>
#include <fstream>
#include <sstream>
#include <thread>

#include "headrace/transfer.h"
#include "hip/runtime.h"
#include "runtime/builtin_backends.h"
#include "sim/fresh.h"
#include "support/checkpoints.h"
#include "support/ranks.h"

namespace headrace::test {
namespace {

constexpr std::int64_t small = 5000;

testing::AssertionResult is_unavailable(std::string_view reason) {
  if (Device::count("hip") != 0) return testing::AssertionFailure() << "there are devices";
  return throws(Kind::device, reason, [] { gpu(); });
}

TEST(HipStart, WithoutAUsableRuntimeThereAreNoDevicesAndTheReasonIsGiven) {
  const char* const cases[][3] = {
      {"HEADRACE_HIP", "/nowhere/libamdhip64.so", "there is no HIP runtime: /nowhere/libamdhip64"},
      {"HEADRACE_HIP", "libm.so.6", "too old: it has no hipRuntimeGetVersion"},
      {"HEADRACE_SIM_HIP_VERSION", "60140091", "too old: it is 6.1, and we need 6.2"},
      {"HEADRACE_SIM_DEVICES", "0", "hipGetDeviceCount gave"}};
  for (const auto& each : cases) {
    const ScopedEnv setting(each[0], each[1]);
    on_fresh_driver([&] { EXPECT_TRUE(is_unavailable(each[2])); });
  }
}

class HipLoading : public WithDirectory {};

TEST_F(HipLoading, TheCopyThatIsLoadedServesWhateverItsVersion) {
  const std::string usual = "libamdhip64.so.7";
  const std::string unknown = "libamdhip64.so.9";
  std::ostringstream bytes;
  bytes << std::ifstream(HEADRACE_SIM_HIP).rdbuf();
  std::string library = bytes.str();
  library.replace(library.find(usual), usual.size(), unknown);  // the name that it answers to
  std::filesystem::create_directories(root);
  std::ofstream(root / unknown) << library;
  on_fresh_driver([&] {
    ASSERT_NE(dlopen((root / unknown).c_str(), RTLD_NOW), nullptr);
    EXPECT_EQ(Device::count("hip"), 2);
    EXPECT_EQ(dlopen(usual.c_str(), RTLD_NOW | RTLD_NOLOAD), nullptr);
  });
}

TEST(HipStart, EveryRankIsToldThatRcclIsMissing) {
  const ScopedEnv nowhere("HEADRACE_RCCL", "/nowhere/librccl.so.1");
  on_fresh_driver([] {
    on_ranks(2, [](const Group& group) {
      const Tensor tensor = vector_of(std::vector{1}, gpu(group.rank()));
      EXPECT_TRUE(throws(group.rank() == 0 ? Kind::device : Kind::ranks, "need RCCL: /nowhere",
                         [&] { group.all_reduce(tensor).wait(); }));
    });
  });
}

TEST(HipCalls, LeaveTheThreadItsDeviceAndNoError) {
  on_fresh_driver([] {
    const auto device_in_use = [] {
      int device = -1;
      hip::runtime().GetDevice(&device);
      return device;
    };
    hip::runtime().SetDevice(1);
    // Each makes a call that fails: the first asks about pageable memory.
    reload(noise_in(Place::pageable, small, 1), gpu()).task.wait();
    EXPECT_TRUE(throws(Kind::memory, "hipMalloc", [] { empty(DType::u8, {1L << 50}, gpu()); }));
    EXPECT_EQ(device_in_use(), 1);
    for (const std::uint64_t nth : {1U, 2U}) {
      fail_call("hipSetDevice", nth);
      EXPECT_TRUE(throws(Kind::device, "hipSetDevice gave", [] { const Stream stream(gpu()); }));
      EXPECT_EQ(device_in_use(), 1);
    }
    EXPECT_EQ(hip::runtime().GetLastError.unchecked(), hip::result::success);
  });
}

TEST(HipCalls, PinnedMeansWithinOneRegistration) {
  on_fresh_driver([] {
    const auto is_pinned = [](const void* data, std::size_t bytes) {
      std::int32_t pinned = 0;
      gpu().check(hip_backend.is_pinned(0, data, bytes, &pinned));
      return pinned != 0;
    };
    alignas(4096) static std::byte pages[3][4096];
    for (const int page : {0, 1}) gpu().check(hip_backend.pin(0, pages[page], 4096));
    EXPECT_TRUE(is_pinned(&pages[1][1], 4095));
    EXPECT_FALSE(is_pinned(&pages[0][1], 4096));
    EXPECT_FALSE(is_pinned(&pages[1][1], 4096));
    EXPECT_FALSE(is_pinned(allocate(Place::device, small, gpu()).data, small));
  });
}

TEST(HipCopies, OnePageableByteDoesNotMakeTheCallerWait) {
  on_fresh_driver([] {
    const Tensor there = noise_in(Place::device, 1, 1);
    const Tensor back = allocate(Place::pageable, 1, gpu());
    hr_sim_close_gate(0, nullptr);
    const Task task = copy(back, there, {.follows = {legacy_stream()}});
    EXPECT_TRUE(is_held(task));
    hr_sim_open_gates();
    task.wait();
    EXPECT_TRUE(same(contents(back), noise(1, 1)));
  });
}

TEST(HipCopies, AKernelReachesRegisteredMemoryByItsOtherAddress) {
  on_fresh_driver([] {
    const Tensor there = noise_in(Place::device, small, 1);
    alignas(4096) static std::byte page[4096];
    gpu().check(hip_backend.pin(0, page, sizeof page));
    const hr_box every_other{page, there.data, 1, 1, {100}, {2}, {1}};
    const std::uint64_t launches = calls_of(vendor().launch);
    gpu().check(hip_backend.copy_boxes(0, nullptr, HR_TO_HOST, &every_other, 1));
    legacy_stream().synchronize();
    EXPECT_EQ(calls_of(vendor().launch), launches + 1);
    EXPECT_EQ(page[198], noise(small, 1)[99]);

    hr_sim_tolerate_violations();
    EXPECT_NE(hip_backend.copy_boxes(0, nullptr, HR_WITHIN_DEVICE, &every_other, 1), HR_OK);
    EXPECT_EQ(hr_sim_violations(), 1U);
  });
}

TEST(HipEvents, WaitingAndPollingBreakNoCaptureThoughHipsOwnCallsWould) {
  on_fresh_driver([] {
    const Stream capturing(gpu());
    const Stream busy(gpu());
    const Tensor tensor = noise_in(Place::device, small, 1);
    hr_sim_begin_capture(0, capturing.handle());
    hr_sim_close_gate(0, busy.handle());
    const Moved moved = offload(tensor, {.stream = busy});
    EXPECT_TRUE(is_held(moved.task) && !moved.task.done());
    hr_sim_open_gates();
    EXPECT_TRUE(same(contents(moved.tensor), noise(small, 1)));
    EXPECT_TRUE(hr_sim_end_capture());

    hip::Handle event = nullptr;
    int mode = hip::capture_mode_relaxed;
    hip::runtime().EventCreateWithFlags(&event, 0);
    hip::runtime().EventRecord(event, busy.handle());
    hip::runtime().ThreadExchangeStreamCaptureMode(&mode);
    hr_sim_tolerate_violations();
    for (const char* name : {"hipEventQuery", "hipEventSynchronize"}) {
      void* call = dlsym(dlopen(HEADRACE_SIM_HIP, RTLD_NOW), name);
      hr_sim_begin_capture(0, capturing.handle());
      EXPECT_NE(reinterpret_cast<hip::Result (*)(hip::Handle)>(call)(event), hip::result::success);
      EXPECT_FALSE(hr_sim_end_capture());
    }
  });
}

TEST(HipEvents, ADestroyedEventsFlagServesAnotherOnlyOnceItIsRaised) {
  on_fresh_driver([] {
    const Stream ahead(gpu());
    const Stream behind(gpu());
    const auto recorded_on = [](const Stream& stream) {
      hr_event event = nullptr;
      gpu().check(hip_backend.event_create(0, &event));
      gpu().check(hip_backend.event_record(0, event, stream.handle()));
      return event;
    };
    const auto use_flags = [&](const Stream& stream) {
      for (int i = 0; i < 1100; ++i) gpu().check(hip_backend.event_destroy(0, recorded_on(stream)));
    };
    const std::uint64_t before = hr_sim_calls("hipHostMalloc");
    hr_sim_close_gate(0, behind.handle());
    use_flags(behind);
    EXPECT_EQ(hr_sim_calls("hipHostMalloc"), before + 2);
    hr_sim_open_gates();
    for (int round = 0; round < 2; ++round) {
      for (const Stream& stream : {ahead, behind}) stream.synchronize();
      use_flags(ahead);
    }
    EXPECT_EQ(hr_sim_calls("hipHostMalloc"), before + 2);
  });
}

}  // namespace
}  // namespace headrace::test
