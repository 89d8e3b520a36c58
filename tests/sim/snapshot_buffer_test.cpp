// Saves whose device memory comes from a framework's allocator, and whose staging is pinned ahead.
#include "base/errors.h"
#include "sim/caching_allocator.h"
#include "sim/fresh.h"
#include "support/checkpoints.h"

namespace headrace::test {
namespace {

// Five staging blocks of 8 MiB, so the offload changes streams once and ends on the second.
constexpr std::size_t matrix_bytes = 8 << 20;
constexpr std::size_t tensor_count = 5;
constexpr std::size_t state_bytes = tensor_count * matrix_bytes;

// A job that saves as the PyTorch adapter does.
class FrameworkJob {
 public:
  FrameworkJob() {
    for (std::size_t i = 0; i < tensor_count; ++i) {
      state[0].tensors.push_back({text("w", i), noise_in(Place::device, matrix_bytes, i), true});
    }
    state.push_back({"counters", {{"step", noisy(DType::i64, {}, 9)}}});
  }

  Task save(Checkpointer& checkpointer, std::int64_t step, std::size_t spare = state_bytes) {
    const CachingAllocator::Block block = allocator.allocate(spare).value();
    const DeviceUse use{legacy_stream(), spare, block.data, &offload_};
    Task task;
    const auto failure =
        attempt([&] { task = checkpointer.save(step, state, {.devices = {use}}); });
    allocator.free(block, offload_);
    if (failure) std::rethrow_exception(failure);
    return task;
  }

  static void expect_saved_in(const std::filesystem::path& root) {
    State loaded{{"model"}};
    for (std::size_t i = 0; i < tensor_count; ++i) {
      loaded[0].tensors.push_back({text("w", i), empty(DType::u8, {matrix_bytes})});
    }
    ASSERT_TRUE(Checkpointer(root).restore(loaded));
    for (std::size_t i = 0; i < tensor_count; ++i) {
      EXPECT_TRUE(same(contents(loaded[0].tensors[i].tensor), noise(matrix_bytes, i)));
    }
  }

  State state{{"model"}};
  CachingAllocator allocator{gpu(), hr_sim_open_gates};

 private:
  Stream offload_{gpu()};
};

// Calls that allocate, pin, or make the host wait for a whole stream or device.
std::uint64_t slow_calls() {
  std::uint64_t total = calls_of(vendor().allocate_on) + calls_of(vendor().stream_synchronize);
  for (const std::string& call : vendor().waiting_calls) total += calls_of(call);
  return total;
}

bool stream_is_held() { return is_held(submit(legacy_stream(), {})); }

using SnapshotBuffers = WithDirectory;

class EachStaging : public SnapshotBuffers, public testing::WithParamInterface<SnapshotMode> {};

// The simulator aborts if memory is freed with work in flight, or is used afterwards.
TEST_P(EachStaging, AnAllocationAfterASaveSucceedsWheneverItWouldHaveWithNone) {
  on_fresh_driver([&] {
    FrameworkJob job;
    hr_sim_limit_device_bytes(hr_sim_device_bytes() + state_bytes);
    std::int64_t step = 0;
    // A save with its staging there, a first one without, and one under a small budget.
    for (const auto& [reserves, budget] :
         {std::pair(true, 0UL), {false, 0UL}, {true, state_bytes / 2}}) {
      CheckpointerOptions options{.overwrite = true, .snapshot = GetParam()};
      if (budget > 0) options.memory_budget = budget;
      Checkpointer checkpointer(root, options);
      if (reserves) checkpointer.reserve_staging(state_bytes, gpu()).wait();
      if (budget == 0) hr_sim_gate_downloads();
      const Task task = job.save(checkpointer, ++step);
      if (reserves && budget == 0) legacy_stream().synchronize();  // it has been copied

      const auto all = job.allocator.allocate(state_bytes - 16);
      ASSERT_TRUE(all);
      task.wait();
      FrameworkJob::expect_saved_in(root);
      job.allocator.free(*all, legacy_stream());
      job.allocator.empty_cache();
    }
  });
}

TEST_P(EachStaging, NoSaveAllocatesPinsOrSynchronizesOnceItsStagingIsReserved) {
  on_fresh_driver([&] {
    FrameworkJob job;
    constexpr std::size_t spare = 3 * matrix_bytes;
    Checkpointer checkpointer(root, {.keep = Keep{.last = 1}, .snapshot = GetParam()});
    checkpointer.reserve_staging(state_bytes / 3, gpu());
    checkpointer.reserve_staging(state_bytes, gpu()).wait();
    EXPECT_GT(calls_of(vendor().pci_address), 0U);
    const std::uint64_t pins = calls_of(vendor().pin);
    job.save(checkpointer, 0, spare).wait();
    drain();
    // Fingerprints need one page.
    EXPECT_LE(calls_of(vendor().pin) - pins, GetParam() == SnapshotMode::fenced ? 1U : 0U);

    const std::uint64_t before = slow_calls();
    hr_sim_close_gate(0, nullptr);  // a call that waited for the stream would never return
    job.save(checkpointer, 1, spare);
    checkpointer.fence();
    hr_sim_open_gates();
    checkpointer.wait();
    EXPECT_EQ(slow_calls(), before);
    FrameworkJob::expect_saved_in(root);
  });
}

INSTANTIATE_TEST_SUITE_P(SnapshotBuffers, EachStaging,
                         testing::Values(SnapshotMode::automatic, SnapshotMode::fenced));

// An optimizer has a count of four bytes beside each of its large tensors.
TEST_F(SnapshotBuffers, SmallTensorsBetweenLargeOnesAddNoCopiesToTheHost) {
  on_fresh_driver([&] {
    FrameworkJob job;
    Checkpointer checkpointer(root);
    checkpointer.reserve_staging(2 * state_bytes, gpu()).wait();
    State mixed{{"optimizer"}};
    constexpr std::size_t pairs = 50;
    for (std::size_t i = 0; i < 2 * pairs; ++i) {
      const std::size_t bytes = i % 2 == 0 ? 4 : 128 << 10;
      mixed[0].tensors.push_back({text("t", i), noise_in(Place::device, bytes, i)});
    }
    job.state = mixed;
    job.save(checkpointer, 0).wait();
    const std::uint64_t before = calls_of(vendor().copy);
    job.save(checkpointer, 1).wait();
    // A back end with no kernel also copies each tensor on the device.
    EXPECT_EQ(calls_of(vendor().copy) - before, calls_of(vendor().launch) > 0 ? 1 : 2 * pairs + 1);

    for (auto& each : mixed[0].tensors) each.tensor = empty(DType::u8, each.tensor.shape);
    ASSERT_TRUE(checkpointer.restore(mixed));
    for (std::size_t i = 0; i < 2 * pairs; ++i) {
      const Tensor& loaded = mixed[0].tensors[i].tensor;
      EXPECT_TRUE(same(contents(loaded), noise(loaded.bytes(), i)));
    }
  });
}

// A first save makes fewer blocks than it fills if storage keeps up with it, or as here, if it
// fails.
TEST_F(SnapshotBuffers, AFirstSaveLeavesAllTheStagingThatTheNextNeeds) {
  on_fresh_driver([&] {
    FrameworkJob job;
    Checkpointer checkpointer(root);
    fail_call(vendor().pin, 2);
    EXPECT_TRUE(throws(Kind::device, vendor().pin, [&] { job.save(checkpointer, 0).wait(); }));
    drain();
    const std::uint64_t before = slow_calls();
    hr_sim_gate_downloads();
    job.save(checkpointer, 1);
    legacy_stream().synchronize();
    EXPECT_EQ(slow_calls(), before);
    hr_sim_open_gates();
  });
}

TEST_F(SnapshotBuffers, TheFenceWaitsOnlyForWhatDidNotFit) {
  on_fresh_driver([&] {
    if (!has_fingerprints()) return;
    FrameworkJob job;
    Checkpointer checkpointer(root, {.snapshot = SnapshotMode::fenced});
    checkpointer.reserve_staging(state_bytes, gpu()).wait();
    hr_sim_gate_downloads_after(matrix_bytes);
    const Task task = job.save(checkpointer, 0, state_bytes - matrix_bytes);
    checkpointer.fence();
    for (const NamedTensor& each : job.state[0].tensors) {
      overwrite(legacy_stream(), each.tensor.slice(0, 0, 16), each.tensor.slice(0, 16, 32));
    }
    legacy_stream().synchronize();
    EXPECT_EQ(hr_sim_engine_backlog(), state_bytes - matrix_bytes);
    hr_sim_open_gates();
    task.wait();
    FrameworkJob::expect_saved_in(root);
  });
}

TEST_F(SnapshotBuffers, WithoutItsStagingASaveLeavesTheBufferAlone) {
  on_fresh_driver([&] {
    FrameworkJob job;
    Checkpointer checkpointer(root);
    hr_sim_gate_downloads();
    job.save(checkpointer, 0);
    EXPECT_TRUE(stream_is_held());
    hr_sim_open_gates();
  });
}

// Each slice takes a whole block, so a budget of exactly the state's size cannot hold them all.
TEST_F(SnapshotBuffers, TheBufferIsUsedOnlyIfTheBudgetHoldsWholeBlocks) {
  on_fresh_driver([&] {
    FrameworkJob job;
    const Stream offload(gpu());
    for (const bool has_room : {false, true}) {
      const std::size_t budget =
          state_bytes + sizeof(std::int64_t) + (has_room ? 5 * matrix_bytes : 0);
      Checkpointer checkpointer(root, {.memory_budget = budget, .overwrite = true});
      checkpointer.reserve_staging(state_bytes, gpu()).wait();
      const Tensor buffer = noise_in(Place::device, state_bytes, 7);
      const DeviceUse use{legacy_stream(), state_bytes, buffer.data, &offload};
      checkpointer.save(0, job.state, {.devices = {use}}).wait();
      const bool was_used =
          !same(contents(buffer.slice(0, 0, matrix_bytes)), noise(matrix_bytes, 7));
      EXPECT_EQ(was_used, has_room);
      FrameworkJob::expect_saved_in(root);
    }
  });
}

TEST_F(SnapshotBuffers, ABufferWithNoOffloadStreamOfItsDeviceIsRefused) {
  on_fresh_driver([&] {
    const Tensor buffer = allocate(Place::device, 16, gpu());
    const Stream elsewhere(gpu(1));
    for (const Stream* offload : {static_cast<const Stream*>(nullptr), &elsewhere}) {
      const SaveOptions options{.devices = {{legacy_stream(), 16, buffer.data, offload}}};
      EXPECT_TRUE(
          throws(Kind::invalid, "`offload`", [&] { Checkpointer(root).save(0, {}, options); }));
    }
  });
}

TEST_F(SnapshotBuffers, AfterAFailedCallTheBufferIsStillFreedOnlyWhenNothingUsesIt) {
  on_fresh_driver([&] {
    FrameworkJob job;
    Checkpointer checkpointer(root, {.keep = Keep{.last = 1}});
    checkpointer.reserve_staging(state_bytes, gpu()).wait();
    std::int64_t step = 0;
    for (const std::string& call : {vendor().stream_wait, vendor().copy}) {
      fail_each(call, [&] {
        const auto failure = attempt([&] {
          const Task task = job.save(checkpointer, ++step);
          job.allocator.empty_cache();
          task.wait();
        });
        if (failure) {
          EXPECT_TRUE(throws(Kind::device, call, [&] { std::rethrow_exception(failure); }));
        }
        drain();
      });
    }
    FrameworkJob::expect_saved_in(root);
  });
}

TEST_F(SnapshotBuffers, ReservedStagingKeepsToTheBudgetAndGoesAtTheClose) {
  on_fresh_driver([&] {
    constexpr std::size_t budget = 1 << 20;  // four blocks
    const Stream opens_the_device(gpu());
    const std::pair before(calls_of(vendor().pin), calls_of(vendor().unpin));
    Checkpointer checkpointer(root, {.memory_budget = budget});
    fail_call(vendor().pin, 3);
    checkpointer.reserve_staging(state_bytes, gpu()).wait();  // the save would report that
    checkpointer.reserve_staging(state_bytes, gpu()).wait();
    checkpointer.close();
    checkpointer.reserve_staging(state_bytes, gpu()).wait();
    EXPECT_EQ(calls_of(vendor().pin) - before.first, 5U);
    EXPECT_EQ(calls_of(vendor().unpin) - before.second, 4U);
    EXPECT_FALSE(std::filesystem::exists(root));
  });
}

}  // namespace
}  // namespace headrace::test
