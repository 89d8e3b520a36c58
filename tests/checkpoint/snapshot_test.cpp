// A checkpoint is the state at the call, on the host and on a device.
#include <array>
#include <thread>

#include "headrace/transfer.h"
#include "memory/write_guard.h"
#include "support/checkpoints.h"

namespace headrace::test {
namespace {

using Snapshot = WithDirectory;

void scribble(const Tensor& tensor) { fill(tensor, noise(tensor.bytes(), 12345)); }

TEST_F(Snapshot, WritesAfterTheCallOrAfterTheFenceNeverReachTheCheckpoint) {
  for (const auto budget : {std::optional<std::size_t>(), std::optional(small_budget)}) {
    Checkpointer checkpointer(root, {.memory_budget = budget, .overwrite = true});
    for (std::int64_t step = 0; step < 3; ++step) {
      const State state = sample(step);
      const Task task = checkpointer.save(step, state);
      scribble(state[0].tensors[1].tensor);
      scribble(state[1].tensors[0].tensor);
      checkpointer.fence();
      EXPECT_TRUE(checkpointer.fence_ready());
      scribble(state[0].tensors[0].tensor);
      task.wait();
      EXPECT_TRUE(checkpointer.ready());
      EXPECT_TRUE(resumes_at(step));
    }
  }
}

TEST_F(Snapshot, AGuardKeepsTheValuesThroughWritesFromSeveralThreads) {
  Checkpointer checkpointer(root, {.memory_budget = small_budget});
  for (std::int64_t step = 0; step < 5; ++step) {
    State state = sample(step);
    NamedTensor& weight = state[0].tensors[0];
    WriteGuard guard(weight.tensor.data, weight.tensor.bytes());
    weight.guard = &guard;
    checkpointer.save(step, state);
    const auto write = [&](std::int64_t row) {
      guard.before_write();
      scribble(weight.tensor.slice(0, row, row + 50));
    };
    std::thread other(write, 50);
    write(0);
    other.join();
    checkpointer.wait();
    EXPECT_TRUE(resumes_at(step));
  }
}

TEST_F(Snapshot, AGuardThatMayHaveMissedAWriteFailsTheSave) {
  struct Displaced : WriteGuard {
    using WriteGuard::WriteGuard;
    [[nodiscard]] bool is_intact() const noexcept override { return false; }
  };
  Checkpointer checkpointer(root);
  State state = sample(1);
  NamedTensor& weight = state[0].tensors[0];
  Displaced guard(weight.tensor.data, weight.tensor.bytes());
  weight.guard = &guard;
  EXPECT_TRUE(throws(Error::Kind::torn, "'weight' lost its write guard",
                     [&] { checkpointer.save(1, state).wait(); }));
  EXPECT_TRUE(checkpointer.steps().empty());
}

TEST_F(Snapshot, TensorsLiveUntilTheyAreCopiedAndNoLonger) {
  Checkpointer checkpointer(root);
  State state = sample(1);
  const std::weak_ptr<const void> fenced = state[0].tensors[0].tensor.owner;
  checkpointer.save(1, std::move(state));
  checkpointer.fence();
  EXPECT_TRUE(fenced.expired());
  checkpointer.wait();
  EXPECT_TRUE(resumes_at(1));
}

TEST_F(Snapshot, SaveAndRestoreFollowOurPendingCopies) {
  const Stream stream;
  const Op dawdle{.run = [] { std::this_thread::sleep_for(std::chrono::milliseconds(10)); }};
  const Tensor value = noisy(DType::u8, {1000}, 1);
  State state{{"a", {{"t", noisy(DType::u8, {1000}, 2)}}}};
  const Tensor& live = state[0].tensors[0].tensor;
  Checkpointer checkpointer(root);
  submit(stream, dawdle);
  copy(live, value, {.stream = stream});
  checkpointer.save(0, state).wait();
  submit(stream, dawdle);
  copy(live, noisy(DType::u8, {1000}, 3), {.stream = stream});
  checkpointer.restore(state);
  drain();
  EXPECT_TRUE(same(contents(live), contents(value)));
}

// Saves one tensor on a device while the caller's stream is held, and then overwrites it.
class OnDevice : public WithDirectory {
 protected:
  [[nodiscard]] bool holds_the_value_at_the_call() const {
    State loaded{{"a", {{"t", empty(DType::u8, {bytes})}}}};
    return Checkpointer(root).restore(loaded) &&
           same(contents(loaded[0].tensors[0].tensor), noise(bytes, 1));
  }

  static constexpr std::int64_t bytes = 1 << 20;
  const Stream stream{mock_device()};
  const Tensor live = noisy(DType::u8, {bytes}, 1, mock_device());
  const Tensor other = noisy(DType::u8, {bytes}, 2, mock_device());
  const State state{{"a", {{"t", live, true}}}};
  const Op undeclared_write{.enqueue = [this](hr_stream handle) {
    live.device.check(
        live.device.backend().copy(0, handle, HR_WITHIN_DEVICE, live.data, other.data, bytes));
  }};
};

TEST_F(OnDevice, LaterWritesNeverReachTheCheckpointWithOrWithoutSpareMemory) {
  for (int round = 0; round < 8; ++round) {
    const ScopedEnv reorder("HEADRACE_REORDER", std::to_string(round));
    fill(live, noise(bytes, 1));
    Checkpointer checkpointer(root, {.overwrite = true});
    Gate gate(stream);
    checkpointer.save(0, state, {.devices = {{stream, round % 4 == 0 ? live.bytes() : 0}}});
    // One of our own copies needs no stream of the caller's to be ordered.
    const Task write = round % 8 < 2 ? submit(stream, undeclared_write) : copy(live, other);
    gate.open();
    write.wait();
    checkpointer.close();
    ASSERT_TRUE(holds_the_value_at_the_call()) << "round " << round;
  }
}

TEST_F(OnDevice, TheFenceOrdersAStreamWithoutWaitingForIt) {
  Checkpointer checkpointer(root, {.snapshot = SnapshotMode::fenced});
  Gate gate(stream);
  checkpointer.save(0, state, {.devices = {{stream}}});
  checkpointer.fence(std::array{stream});
  const Task write = submit(stream, undeclared_write);
  EXPECT_FALSE(checkpointer.ready());
  gate.open();
  write.wait();
  checkpointer.close();
  EXPECT_TRUE(holds_the_value_at_the_call());
}

TEST_F(OnDevice, AWriteBeforeTheFenceFailsTheSave) {
  // On this device a write lands straight behind the fingerprint, before any byte can leave.
  hr_backend table = mock_device().backend();
  table.name = "tearing";
  table.fingerprint = [](int32_t, hr_stream on, const hr_span* spans, size_t count,
                         uint64_t* sums) {
    if (count == 0) return HR_OK;
    const hr_backend& host = Device().backend();
    auto* data = static_cast<std::byte*>(const_cast<void*>(spans->data));
    const hr_status status = host.fingerprint(0, on, spans, count, sums);
    return status != HR_OK ? status : host.copy(0, on, HR_WITHIN_DEVICE, data + 5000, data, 8);
  };
  register_backend(table);
  const Device device("tearing");
  Checkpointer checkpointer(root, {.snapshot = SnapshotMode::fenced});
  const Task saved =
      checkpointer.save(0, {{"a", {{"t", noisy(DType::u8, {bytes}, 1, device), true}}}},
                        {.devices = {{Stream(device)}}});
  EXPECT_TRUE(throws(Kind::torn, "'t' was written on tearing:0", [&] { saved.wait(); }));
  EXPECT_TRUE(steps().empty());
}

TEST_F(OnDevice, AFailedCopyFailsTheSaveAndTheNextOneWorks) {
  Checkpointer checkpointer(root);
  for (const std::size_t spare : {std::size_t{0}, std::size_t{2} * bytes}) {
    fail_a_mock_copy();
    EXPECT_TRUE(throws(Kind::device, "injected fault", [&] {
      checkpointer.save(0, state, {.devices = {{stream, spare}}}).wait();
    }));
    EXPECT_TRUE(steps().empty());
  }
  checkpointer.save(0, state, {.devices = {{stream}}}).wait();
  EXPECT_TRUE(holds_the_value_at_the_call());
}

}  // namespace
}  // namespace headrace::test
