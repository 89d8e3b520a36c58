// What is XPU's own, on either flavour of its runtime.
#include <dlfcn.h>

#include <cstring>
#include <set>
#include <thread>

#include "base/errors.h"
#include "headrace/transfer.h"
#include "sim/fresh.h"
#include "support/checkpoints.h"
#include "xpu/library.h"

namespace headrace::test {
namespace {

constexpr std::size_t some_bytes = 5000;

// A framework's kernel, which is queued on either flavour. It must outlive its run.
struct Assignment {
  Tensor dst;
  Tensor src;

  void launch() {
    const auto kernel = [](void* argument) {
      const auto& [to, from] = *static_cast<Assignment*>(argument);
      std::memcpy(hr_sim_bytes_at(to.data), hr_sim_bytes_at(from.data), from.bytes());
    };
    ASSERT_TRUE(hr_sim_launch(0, nullptr, kernel, this));
  }
};

std::uint64_t copy_calls() { return calls_of("xpu_memcpy") + calls_of("xpu_memcpy_async"); }

// Fails each call that `work` makes, in turn, and gives those whose failure was reported.
std::set<std::string> fail_every_call(const Vendor::Calls& calls,
                                      const std::function<void()>& work) {
  std::set<std::string> reported;
  work();
  for (const std::string& call : calls) {
    fail_each(call, [&] {
      if (const auto failure = attempt(work)) {
        EXPECT_TRUE(throws(Kind::device, call + " gave error 707 (invalid parameter)",
                           [&] { std::rethrow_exception(failure); }));
        reported.insert(call);
      }
      drain();
    });
  }
  work();
  EXPECT_TRUE(reported.contains(gpu().copy_blocks() ? "xpu_memcpy" : "xpu_memcpy_async"));
  return reported;
}

TEST(NoXpu, AMissingRuntimeIsNamed) {
  if (Device::count("xpu") > 0) GTEST_SKIP() << "this machine has one";
  EXPECT_TRUE(throws(Kind::device, "there is no Kunlunxin runtime: libxpurt.so", [] { gpu(); }));
}

TEST(Xpu, TheLoadedRuntimeIsTakenEvenIfItIsTooOld) {
  on_fresh_driver([] {
    ASSERT_NE(dlopen(HEADRACE_TOO_OLD_XPU, RTLD_NOW | RTLD_LOCAL), nullptr);
    EXPECT_EQ(Device::count("xpu"), 0);
    EXPECT_TRUE(throws(Kind::device, "too old: it has no xpu_stream_wait_event", [] { gpu(); }));
  });
}

TEST(Xpu, AThreadKeepsItsDevice) {
  on_fresh_driver([] {
    xpu::library().set_device(1);
    EXPECT_TRUE(same(contents(noise_in(Place::device, some_bytes, 1)), noise(some_bytes, 1)));
    int device = 0;
    xpu::library().current_device(&device);
    EXPECT_EQ(device, 1);
  });
}

TEST(Xpu, OnlyACopyThatBlocksDoesWithoutPinning) {
  on_fresh_driver([] {
    fail_call(vendor().pin, 1, xpu::result::unsupported);
    const auto failure = attempt([] {
      const Tensor there = noise_in(Place::device, some_bytes, 1);
      EXPECT_TRUE(same(contents(there), noise(some_bytes, 1)));
    });
    EXPECT_TRUE(hr_sim_disarm());
    EXPECT_EQ(!failure, gpu().copy_blocks());
  });
}

// The gate stays shut until all the calls have returned.
TEST(Xpu, CopiesFollowAFrameworkWithNoWaitAndItsNextWorkFollowsThem) {
  on_fresh_driver([] {
    const Tensor live = noise_in(Place::device, some_bytes, 1);
    Assignment before{live, noise_in(Place::device, some_bytes, 2)};
    Assignment after{live, noise_in(Place::device, some_bytes, 3)};
    const Tensor swapped = allocate(Place::device, some_bytes, gpu());
    const Order order{.follows = {legacy_stream()}};
    hr_sim_close_gate(0, nullptr);
    before.launch();
    const Moved down = offload(live, order);
    const Moved up = reload(down.tensor, gpu(), order);
    const Task joined = concat(std::vector{up.tensor.slice(0, 0, 9), live.slice(0, 9, some_bytes)},
                               0, swapped, order);
    for (const Task& task : {down.task, up.task, joined})
      EXPECT_TRUE(is_held(task) && !task.done());

    if (gpu().copy_blocks()) hr_sim_open_gates();  // no stream can wait for the host
    joined.wait_on(legacy_stream());
    after.launch();
    hr_sim_open_gates();
    while (!joined.done()) std::this_thread::yield();
    EXPECT_TRUE(same(contents(swapped), noise(some_bytes, 2)));
    legacy_stream().synchronize();
    EXPECT_TRUE(same(contents(live), noise(some_bytes, 3)));
  });
}

TEST(Xpu, ShortRunsTakeFewCallsAndLeaveTheGapsAlone) {
  on_fresh_driver([] {
    const Layout dense = Layout::dense(DType::f32, {150, 200});
    const Layout transposed{DType::f32, {150, 200}, {4, 600}, 0, 120'000};
    const Layout padded_and_flipped{DType::f32, {150, 200}, {-4, 640}, 596, 128'000};
    const std::pair<Place, Place> routes[] = {{Place::device, Place::device},
                                              {Place::device, Place::pinned},
                                              {Place::pageable, Place::device}};
    for (const auto& [from, to] : routes) {
      for (const auto& [read, written] :
           {std::pair(transposed, dense), {dense, padded_and_flipped}}) {
        Modelled src(read, from, 1);
        Modelled dst(written, to, 2);
        assign(dst.model(), src.model());
        const std::uint64_t before = copy_calls();
        copy(dst.view(), src.view()).wait();
        EXPECT_LE(copy_calls() - before, 201U);
        EXPECT_TRUE(dst.matches());
      }
    }
  });
}

TEST(Xpu, AConcatOfNarrowColumnsIsWrittenInLongStretches) {
  on_fresh_driver([] {
    constexpr std::int64_t rows = 5000;
    constexpr std::int64_t width = 500;  // too much for one block of staging
    const Tensor both = noise_in(Place::device, 2 * rows * width, 1);
    const Tensor halves = Tensor::over(both.data, DType::u8, {2 * rows, width}, gpu());
    const Tensor joined = empty(DType::u8, {rows, 2 * width}, gpu());
    const std::uint64_t before = copy_calls();
    concat(std::vector{halves.slice(0, 0, rows), halves.slice(0, rows, 2 * rows)}, 1, joined)
        .wait();
    EXPECT_EQ(copy_calls() - before, 6U);

    const Bytes given = contents(both);
    Bytes expected(given.size());
    for (std::size_t run = 0; run < 2 * rows; ++run) {
      std::memcpy(&expected[run * width], &given[((run % 2 * rows) + (run / 2)) * width], width);
    }
    EXPECT_TRUE(same(contents(joined), expected));
  });
}

TEST(Xpu, AnyFailedCallOfACopyGivesAnErrorThatNamesItOrTheRightResult) {
  on_fresh_driver([] {
    const Bytes content = noise(some_bytes, 1);
    const Tensor start = empty(DType::u8, {50, 100});
    fill(start, content);
    const auto reported = fail_every_call(vendor().calls, [&] {
      const Device device = gpu(1);  // not the threads' own
      const Order order{.stream = Stream(device), .follows = {Stream::borrow(device, nullptr)}};
      Tensor turned = empty(DType::u8, start.shape, device);
      turned.strides = {1, 50};
      const Task up = copy(turned, start, order);
      const Moved down = offload(turned, order);
      down.task.settle();
      up.wait();
      down.task.wait();
      EXPECT_TRUE(same(contents(down.tensor), content));
    });
    for (const char* call : {"xpu_set_device", "xpu_malloc", "xpu_wait", "xpu_event_record"}) {
      EXPECT_TRUE(reported.contains(call)) << call;
    }
  });
}

TEST(Xpu, AFaultFailsPendingCopiesAndSparesOtherDevices) {
  on_fresh_driver([] {
    const Tensor tensor = noise_in(Place::device, some_bytes, 1);
    hr_sim_close_gate(0, nullptr);
    const Moved down = offload(tensor, {.follows = {legacy_stream()}});
    const Moved up = reload(down.tensor, gpu());
    hr_sim_fault(0);
    EXPECT_TRUE(throws(Kind::device, vendor().fault, [&] { up.task.wait(); }));
    const Tensor elsewhere = empty(DType::u8, {some_bytes}, gpu(1));
    fill(elsewhere, noise(some_bytes, 2));
    EXPECT_TRUE(same(contents(elsewhere), noise(some_bytes, 2)));
  });
}

class XpuCheckpoint : public WithDirectory {};

TEST_F(XpuCheckpoint, InEitherModeASaveIsTheStateAtTheCallOrNamesTheFailedCall) {
  on_fresh_driver([&] {
    const Tensor live = noise_in(Place::device, some_bytes, 1);
    Assignment before{live, noise_in(Place::device, some_bytes, 2)};
    Assignment after{live, noise_in(Place::device, some_bytes, 3)};
    State state{{"model", {{"weight", live, true}}}};
    Vendor::Calls calls = vendor().calls;
    std::erase(calls, "xpu_current_device");  // it begins each of the others
    std::int64_t step = 0;
    for (const SnapshotMode mode : {SnapshotMode::automatic, SnapshotMode::fenced}) {
      Checkpointer checkpointer(
          root, {.keep = Keep{.last = 1}, .memory_budget = small_budget, .snapshot = mode});
      fail_every_call(calls, [&] {
        before.launch();
        const Task task =
            checkpointer.save(++step, state, {.devices = {{legacy_stream(), 1 << 20}}});
        const auto unfenced = attempt([&] { checkpointer.fence(); });
        after.launch();
        task.wait();
        if (unfenced) std::rethrow_exception(unfenced);
        EXPECT_EQ(checkpointer.restore(state, {}, {legacy_stream()}), step);
        const Moved back = offload(live);
        back.task.wait();
        EXPECT_TRUE(same(contents(back.tensor), noise(some_bytes, 2)));
      });
    }
  });
}

}  // namespace
}  // namespace headrace::test
