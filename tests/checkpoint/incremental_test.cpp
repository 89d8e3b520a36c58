// Incremental saves of tensors on a device. The Python tests cover the host.
#include "support/checkpoints.h"

namespace headrace::test {
namespace {

using Incremental = WithDirectory;

TEST_F(Incremental, CopiesOnlyWhatHasChangedOnADevice) {
  constexpr std::int64_t frozen_bytes = (1 << 20) + 3;
  constexpr std::int64_t trained_bytes = 1000;
  hr_backend table = mock_device().backend();
  table.size = sizeof table;
  table.name = "hashing";
  table.hash = Device().backend().hash;
  register_backend(table);
  const Device device("hashing");
  const Stream stream(device);
  // The first tensor changes only at step 4, and the last at every step.
  const auto state_at = [&](std::int64_t step) -> State {
    const auto seed = static_cast<std::uint64_t>(10 + step);
    return {{"model",
             {{"thawed", noisy(DType::u8, {frozen_bytes}, step < 4 ? 1 : 2, device), true},
              {"frozen", noisy(DType::u8, {frozen_bytes}, 3, device)},
              {"trained", noisy(DType::u8, {trained_bytes}, seed, device), true}}}};
  };
  for (const SnapshotMode mode : {SnapshotMode::automatic, SnapshotMode::fenced}) {
    fs::remove_all(root);
    Checkpointer checkpointer(root, {.snapshot = mode, .incremental = true});
    std::vector<std::size_t> copied;
    std::vector<std::size_t> reused;
    for (std::int64_t step = 0; step < 7; ++step) {
      std::size_t asked = 0;
      const auto with_buffer = [&](std::size_t bytes) {
        asked += bytes;
        return DeviceUse{stream, mode == SnapshotMode::fenced ? 0 : bytes};
      };
      const auto stats = std::make_shared<SaveStats>();
      const DeviceUse use{.stream = stream, .with_buffer = with_buffer};
      checkpointer.save(step, state_at(step), {.devices = {use}, .stats = stats}).wait();
      copied.push_back(asked >> 20);
      reused.push_back(stats->reused_bytes >> 20);

      State restored = state_at(6 - step);
      Checkpointer(root).restore(restored, {}, {stream});
      EXPECT_TRUE(same_state(restored, state_at(step)));
    }
    EXPECT_EQ(copied, (std::vector<std::size_t>{2, 2, 0, 0, 1, 1, 0}));
    EXPECT_EQ(reused, (std::vector<std::size_t>{0, 0, 2, 2, 1, 1, 2}));
  }
}

}  // namespace
}  // namespace headrace::test
