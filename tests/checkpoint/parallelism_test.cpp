// How the writers and the files of a save follow the storage.
#include "storage/parallelism.h"

#include "base/errors.h"
#include "checkpoint/save/save_plan.h"
#include "support/checkpoints.h"

namespace headrace::test {
namespace {

using Parallelism = WithDirectory;

TEST_F(Parallelism, FollowsTheMountTheDisksAndTheCores) {
  const auto decide = [](const char* type, unsigned disks, unsigned cores) {
    const auto [writers, needs_several_files, needs_order] =
        write_parallelism_of(type, disks, cores);
    return std::pair(writers, needs_several_files);
  };
  EXPECT_EQ(decide("ext4", 1, 64), std::pair(4U, false));
  EXPECT_EQ(decide("xfs", 8, 64), std::pair(16U, false));
  EXPECT_EQ(decide("xfs", 8, 1), std::pair(4U, false));
  EXPECT_EQ(decide("", 1, 8), std::pair(4U, false));
  EXPECT_EQ(decide("lustre", 1, 64), std::pair(16U, true));
  EXPECT_EQ(decide("fuse.juicefs", 1, 2), std::pair(8U, true));
  EXPECT_EQ(decide("tmpfs", 1, 12), std::pair(6U, true));
}

TEST_F(Parallelism, DisksAreCountedThroughStackedDevices) {
  for (const char* disk : {"md0/slaves/a", "md0/slaves/b", "c"})
    fs::create_directories(root / "dm-0/slaves" / disk);
  EXPECT_EQ(disks_under(root / "dm-0"), 3);
  EXPECT_EQ(disks_under(root / "absent"), 1);
}

TEST_F(Parallelism, LargeEntriesAreSplitButTheModelStaysWhole) {
  const auto spread = [](std::size_t smallest, const std::map<std::string, std::string>& attached) {
    State state{{"model"}, {"optim"}};
    for (std::uint64_t i = 0; i < 24; ++i)
      state[i < 12 ? 0 : 1].tensors.push_back({text(i), noisy(DType::u8, {4096}, i)});
    SavePlan plan(std::move(state), true);
    plan.spread_over(6, smallest, attached);
    plan.arrange();
    std::map<std::string, std::size_t> counts;
    for (const FileLayout& file : plan.files()) counts[file.name] = file.tensors.size();
    std::set<std::size_t> first_written;
    for (const FileRange& range : plan.ranges(4096, 4096)) {
      if (!first_written.insert(range.file).second) break;
    }
    return std::pair(counts, first_written.size());
  };
  const auto [counts, at_once] = spread(4096, {});
  using Counts = decltype(spread(0, {}).first);
  EXPECT_EQ(counts, (Counts{{"model.safetensors", 12},
                            {"optim.safetensors", 4},
                            {"optim.2.safetensors", 4},
                            {"optim.3.safetensors", 4}}));
  EXPECT_EQ(at_once, 4);
  EXPECT_EQ(spread(1 << 20, {}).first.size(), 2);
  EXPECT_FALSE(spread(4096, {{"optim.2.safetensors", ""}}).first.contains("optim.2.safetensors"));
}

}  // namespace
}  // namespace headrace::test
