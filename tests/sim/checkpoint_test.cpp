// Checkpoints of tensors on a GPU. The caller's work is on the legacy stream, as PyTorch's is.
#include <chrono>
#include <thread>

#include "base/errors.h"
#include "sim/fresh.h"
#include "support/checkpoints.h"
#include "support/memory_bucket.h"
#include "transfer/copy_chain.h"

namespace headrace::test {
namespace {

constexpr std::size_t weight_bytes = 300 << 10;

// The thread that ran a copy may release its memory a moment after the save has ended.
bool device_bytes_return_to(std::uint64_t expected) {
  for (int tries = 0; tries < 30'000 && hr_sim_device_bytes() != expected; ++tries) {
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
  return hr_sim_device_bytes() == expected;
}
constexpr std::size_t plenty = 1 << 30;

// Tensors for the copy engine and for the kernels, with and without a fingerprint, on two devices
// and the host. `scrambled` lies over a buffer with its axes permuted, and gaps.
class Job {
 public:
  explicit Job(std::uint64_t seed) {
    const auto add = [&](Entry& entry, const std::string& name, const Layout& layout, Device device,
                         bool fenced) {
      const auto bytes = static_cast<std::int64_t>(layout.buffer_bytes);
      buffers_.push_back(noisy(DType::u8, {bytes}, (100 * seed) + buffers_.size(), device));
      layouts_.push_back(layout);
      fenced_.push_back(fenced);
      entry.tensors.push_back({name, layout.over(buffers_.back()), fenced});
    };
    Random random(1);
    Entry model{"model"};
    Entry optim{"optim"};
    add(model, "weight", Layout::dense(DType::u8, {weight_bytes}), gpu(), true);
    add(model, "transposed", {DType::f32, {40, 70}, {4, 160}, 0, 11'200}, gpu(), true);
    add(model, "scrambled", Layout::random(random, DType::bf16, {5, 6, 7}), gpu(), true);
    add(model, "statistics", Layout::dense(DType::f32, {64}), gpu(), false);
    add(model, "odd", Layout::dense(DType::u8, {1001}), gpu(), true);
    add(model, "nothing", {DType::f32, {0, 3}, {12, 4}, 0, 16}, gpu(), true);
    add(model, "remote", Layout::dense(DType::f32, {3000}), gpu(1), true);
    for (int i = 0; i < 6; ++i) {
      add(optim, text("moment", i), Layout::dense(DType::f32, {1024}), gpu(), true);
      add(optim, text("step", i), Layout::dense(DType::i64, {}), Device(), i == 0);
    }
    state = {model, optim};
  }

  static Stream stream_of(Device device) { return Stream::borrow(device, nullptr); }

  static SaveOptions uses(std::size_t spare_bytes) {
    return {.devices = {{legacy_stream(), spare_bytes}, {stream_of(gpu(1)), spare_bytes}}};
  }

  // Takes the values of `other`, in stream order, for the tensors on one side of the fence.
  void become(const Job& other, bool fenced) const {
    for (std::size_t i = 0; i < buffers_.size(); ++i) {
      if (fenced_[i] != fenced) continue;
      if (buffers_[i].device.is_host()) {
        fill(buffers_[i], contents(other.buffers_[i]));
      } else {
        overwrite(stream_of(buffers_[i].device), buffers_[i], other.buffers_[i]);
      }
    }
  }

  // The elements of every tensor, without the gaps.
  [[nodiscard]] Bytes values() const {
    Bytes all;
    for (std::size_t i = 0; i < buffers_.size(); ++i) {
      Bytes buffer = contents(buffers_[i]);
      const Tensor dense = empty(layouts_[i].dtype, layouts_[i].shape);
      assign(dense, layouts_[i].over({.data = buffer.data()}));
      const Bytes own = contents(dense);
      all.insert(all.end(), own.begin(), own.end());
    }
    return all;
  }

  static void synchronize() {
    for (const DeviceUse& use : uses(0).devices) use.stream.synchronize();
  }

  State state;

 private:
  std::vector<Tensor> buffers_;
  std::vector<Layout> layouts_;
  std::vector<bool> fenced_;
};

class GpuCheckpoint : public WithDirectory {
 protected:
  // Whether a new run finds `step`, with the values of Job(seed).
  testing::AssertionResult holds(std::int64_t step, std::uint64_t seed,
                                 std::optional<std::size_t> budget = {}) const {
    Job restored(unsaved);
    const auto found = Checkpointer(root, {.memory_budget = budget})
                           .restore(restored.state, {}, {legacy_stream(), Job::stream_of(gpu(1))});
    if (found != step) return testing::AssertionFailure() << "resumed at " << found.value_or(-1);
    return same(restored.values(), Job(seed).values());
  }
};

struct Way {
  SnapshotMode mode;
  std::size_t spare_bytes;
};

class EachWay : public GpuCheckpoint, public testing::WithParamInterface<Way> {
 protected:
  const SnapshotMode mode = GetParam().mode;
  const std::size_t spare_bytes = GetParam().spare_bytes;
};

TEST_P(EachWay, ACheckpointIsTheStateAtTheCallInStreamOrder) {
  on_fresh_driver([&] {
    const Job live(1);
    const Job saved(2);
    const Job later(3);
    std::int64_t step = 0;
    for (const auto budget : {std::optional<std::size_t>(), std::optional(small_budget)}) {
      Checkpointer checkpointer(root, {.memory_budget = budget, .snapshot = mode});
      // With staging for all of it, neither the save nor the fence waits for the device, provided
      // that no fenced tensor is on the host.
      State state = live.state;
      state[1].tensors[1].fenced = budget.has_value();
      if (!budget) hr_sim_close_gate(0, nullptr);
      for (const bool fenced : {false, true}) live.become(saved, fenced);

      const Task task = checkpointer.save(++step, state, Job::uses(spare_bytes));
      live.become(later, false);
      checkpointer.fence();
      live.become(later, true);
      EXPECT_TRUE(budget || is_held(task));
      hr_sim_open_gates();
      checkpointer.close();
      Job::synchronize();
      EXPECT_TRUE(holds(step, 2, budget));
      EXPECT_TRUE(same(live.values(), later.values()));
    }
  });
}

TEST_P(EachWay, ASaveTakesNoMoreDeviceMemoryThanIsSpareAndGivesItBack) {
  on_fresh_driver([&] {
    const Job live(1);
    Checkpointer checkpointer(root, {.snapshot = mode});
    const std::uint64_t before = hr_sim_device_bytes();
    hr_sim_close_gate(0, nullptr);
    checkpointer.save(0, {live.state[1]}, Job::uses(spare_bytes));
    const std::uint64_t taken = hr_sim_device_bytes() - before;
    EXPECT_LE(taken, spare_bytes);
    EXPECT_EQ(taken > 0, spare_bytes > 0);
    hr_sim_open_gates();
    checkpointer.wait();
    EXPECT_TRUE(device_bytes_return_to(before));
  });
}

class EachMode : public EachWay {};

TEST_P(EachMode, AFailedCallFailsTheSaveOrDoesNoHarm) {
  on_fresh_driver([&] {
    const Job live(1);
    const Job saved(2);
    const Job later(3);
    Checkpointer checkpointer(root, {.keep = Keep{.last = 1}, .snapshot = mode});
    checkpointer.save(0, live.state, Job::uses(spare_bytes)).wait();
    std::int64_t step = 0;
    int failures = 0;
    for (const std::string& call :
         {vendor().allocate_on, vendor().copy, vendor().launch, vendor().stream_wait,
          vendor().event_record, vendor().event_synchronize}) {
      for (std::uint64_t nth = 1, happened = 1; happened != 0; ++nth) {
        SCOPED_TRACE(text(call, " number ", nth));
        for (const bool fenced : {false, true}) live.become(saved, fenced);
        fail_call(call, nth);
        const auto failure = attempt([&] {
          const Task task = checkpointer.save(step + 1, live.state, Job::uses(spare_bytes));
          checkpointer.fence();
          // These writes are such copies themselves.
          if (call != vendor().copy) live.become(later, true);
          task.wait();
        });
        drain();
        happened = static_cast<std::uint64_t>(hr_sim_disarm());
        if (failure) {
          EXPECT_TRUE(throws(Kind::device, call, [&] { std::rethrow_exception(failure); }));
          ++failures;
        } else {
          EXPECT_TRUE(holds(++step, 2));
        }
        EXPECT_EQ(checkpointer.steps(), Steps{step});
      }
    }
    EXPECT_GE(failures, 10);
  });
}

// The large tensor does not fit in the budget, and an upload keeps the blocks after a missing one.
TEST_P(EachMode, AnUploadUnderABudgetEndsWhetherOrNotACopyFails) {
  on_fresh_driver([&] {
    MemoryBucket::instance().objects.clear();
    const auto state_of = [](const Job& job, std::uint64_t seed) {
      State state = job.state;
      state[0].tensors.push_back({"large", noisy(DType::u8, {12 << 20}, seed, gpu()), true});
      return state;
    };
    const Job live(1);
    const State state = state_of(live, 1);
    Checkpointer checkpointer("s3://memory/gpu", {.memory_budget = 4 << 20, .snapshot = mode});
    fail_call(vendor().copy, 2);
    EXPECT_THROW(checkpointer.save(1, state, Job::uses(0)).wait(), Error);
    drain();
    hr_sim_disarm();
    checkpointer.save(1, state, Job::uses(spare_bytes)).wait();

    const Job restored(2);
    State filled = state_of(restored, 2);
    checkpointer.restore(filled, {}, {legacy_stream(), Job::stream_of(gpu(1))});
    EXPECT_TRUE(same(restored.values(), live.values()));
    EXPECT_TRUE(
        same(contents(filled[0].tensors.back().tensor), contents(state[0].tensors.back().tensor)));
  });
}

TEST_P(EachMode, AFaultFailsTheSaveAndLeavesTheLastCheckpoint) {
  on_fresh_driver([&] {
    const Job live(1);
    Checkpointer checkpointer(root, {.keep = Keep{.last = 1}, .snapshot = mode});
    checkpointer.save(1, live.state, Job::uses(spare_bytes)).wait();
    hr_sim_close_gate(0, nullptr);
    const Task task = checkpointer.save(2, live.state, Job::uses(spare_bytes));
    hr_sim_fault(0);
    checkpointer.fence();
    EXPECT_TRUE(throws(Kind::device, vendor().fault, [&] { task.wait(); }));
  });
  on_fresh_driver([&] { EXPECT_TRUE(holds(1, 1)); });
}

std::string name_of(const testing::TestParamInfo<Way>& way) {
  return text(way.param.mode == SnapshotMode::fenced ? "fenced_" : "", "spare_",
              way.param.spare_bytes);
}

constexpr Way partly_spare{SnapshotMode::automatic, 20 << 10};
constexpr Way fenced_way{SnapshotMode::fenced, 20 << 10};
INSTANTIATE_TEST_SUITE_P(GpuCheckpoint, EachWay,
                         testing::Values(Way{SnapshotMode::automatic, 0}, partly_spare,
                                         Way{SnapshotMode::automatic, plenty},
                                         Way{SnapshotMode::fenced, 0}, fenced_way),
                         name_of);
INSTANTIATE_TEST_SUITE_P(GpuCheckpoint, EachMode, testing::Values(partly_spare, fenced_way),
                         name_of);

TEST_F(GpuCheckpoint, TheCallersStreamWaitsForTheOffloadOnlyWhereItMust) {
  on_fresh_driver([&] {
    const State state{{"model", {{"weight", noise_in(Place::device, weight_bytes, 1), true}}}};
    std::int64_t step = 0;
    for (const auto [mode, spare] : {Way{SnapshotMode::automatic, 0},
                                     {SnapshotMode::automatic, plenty},
                                     {SnapshotMode::fenced, 0}}) {
      Checkpointer checkpointer(root, {.snapshot = mode});
      hr_sim_gate_downloads();
      checkpointer.save(++step, state, Job::uses(spare));
      const auto expect_held = [](bool held) {
        const Task mark = submit(legacy_stream(), {});
        if (!held) mark.wait();
        EXPECT_EQ(is_held(mark), held);
      };
      expect_held(spare == 0 && (mode == SnapshotMode::automatic || !has_fingerprints()));
      checkpointer.fence();
      expect_held(spare == 0);
      hr_sim_open_gates();
      checkpointer.close();
    }
  });
}

TEST_F(GpuCheckpoint, AShortCopyWaitsForAtMostTwoChunksOfTheOffload) {
  on_fresh_driver([&] {
    constexpr std::size_t chunk = CopyChain::chunk_bytes;
    const State state{{"model", {{"weight", allocate(Place::device, 3 * chunk, gpu())}}}};
    Checkpointer checkpointer(root);
    const auto save = [&] { checkpointer.save(1, state, Job::uses(0)); };
    EXPECT_LE(bytes_ahead_of_a_short_copy(HR_TO_HOST, save), 2 * chunk);
  });
}

TEST_F(GpuCheckpoint, AWriteBeforeTheFenceTearsTheSaveAndCommitsNothing) {
  on_fresh_driver([&] {
    if (!has_fingerprints()) return;
    const Tensor weight = noise_in(Place::device, weight_bytes, 1);
    const Tensor other = noise_in(Place::device, 1, 2);
    const State state{{"model", {{"weight", weight, true}}}};
    Checkpointer checkpointer(root, {.snapshot = SnapshotMode::fenced});
    hr_sim_gate_downloads();
    const Task task = checkpointer.save(1, state, Job::uses(0));
    overwrite(legacy_stream(), weight.slice(0, 70'001, 70'002), other);
    legacy_stream().synchronize();
    hr_sim_open_gates();
    EXPECT_TRUE(
        throws(Kind::torn, "'weight' was written on " + gpu().name(), [&] { task.wait(); }));
    EXPECT_EQ(checkpointer.steps(), Steps{});

    checkpointer.save(2, state, Job::uses(0)).wait();
    EXPECT_EQ(checkpointer.steps(), Steps{2});
  });
}

TEST_F(GpuCheckpoint, AFullDeviceStillSaves) {
  on_fresh_driver([&] {
    const Job live(1);
    fail_call(vendor().allocate_on, 1, vendor().out_of_memory);
    Checkpointer(root).save(1, live.state, Job::uses(plenty)).wait();
    EXPECT_TRUE(hr_sim_disarm());
    EXPECT_TRUE(holds(1, 1));
  });
}

TEST_F(GpuCheckpoint, ASaveAfterTheFirstMakesNoCallThatWaitsForTheDevice) {
  on_fresh_driver([&] {
    // One slice, so that the first save has pinned all the staging that the second can want.
    const State state{{"model", {{"weight", noise_in(Place::device, weight_bytes, 1), true}}}};
    Checkpointer checkpointer(root);
    const auto waiting_calls = [] {
      std::uint64_t total = 0;
      for (const std::string& call : vendor().waiting_calls) total += calls_of(call);
      return total;
    };
    const std::uint64_t bytes = hr_sim_device_bytes();
    checkpointer.save(1, state, Job::uses(plenty)).wait();
    EXPECT_TRUE(device_bytes_return_to(bytes));
    const std::uint64_t before = waiting_calls();
    const Stream busy(gpu());
    hr_sim_close_gate(0, busy.handle());
    checkpointer.save(2, state, Job::uses(plenty)).wait();
    EXPECT_TRUE(device_bytes_return_to(bytes));
    EXPECT_EQ(waiting_calls(), before);
    EXPECT_EQ(calls_of(vendor().allocate_on), 2U);
    hr_sim_open_gates();
  });
}

TEST_F(GpuCheckpoint, WithoutAPoolTheCopyIsInPlainMemory) {
  for (const bool supported : {false, true}) {
    const ScopedEnv pools("HEADRACE_SIM_POOLS", supported ? "1" : "0");
    on_fresh_driver([&] {
      const Job live(1);
      const std::pair before(calls_of(vendor().deallocate), hr_sim_device_bytes());
      fail_call(vendor().create_pool, 1, vendor().out_of_memory);
      Checkpointer(root).save(supported ? 2 : 1, live.state, Job::uses(plenty)).wait();
      EXPECT_TRUE(device_bytes_return_to(before.second));
      EXPECT_EQ(calls_of(vendor().deallocate) - before.first, supported ? 1U : 2U);
      EXPECT_TRUE(holds(supported ? 2 : 1, 1));
    });
  }
}

TEST_F(GpuCheckpoint, RestoreFollowsTheCallersWorkAndReportsAFailedUpload) {
  on_fresh_driver([&] {
    const Job saved(1);
    const Job other(2);
    Job live(3);
    Checkpointer checkpointer(root, {.memory_budget = small_budget});
    checkpointer.save(1, saved.state, Job::uses(0)).wait();
    const std::vector streams{legacy_stream(), Job::stream_of(gpu(1))};

    for (int i = 0; i < 50; ++i) live.become(other, true);
    EXPECT_EQ(checkpointer.restore(live.state, {}, streams), 1);
    Job::synchronize();
    EXPECT_TRUE(same(live.values(), saved.values()));

    for (const std::string& call : {vendor().pin, vendor().copy, vendor().launch}) {
      fail_call(call);
      EXPECT_TRUE(
          throws(Kind::device, call, [&] { checkpointer.restore(live.state, {}, streams); }));
    }
    EXPECT_TRUE(holds(1, 1));
  });
}

}  // namespace
}  // namespace headrace::test
