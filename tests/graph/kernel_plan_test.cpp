#include "graph/kernel_plan.h"

#include <random>

#include "support/support.h"

namespace headrace::test {
namespace {

using graph::BufferIndex;
using graph::BufferPart;
using graph::BufferSpec;
using graph::KernelPlan;
using graph::KernelSpec;

constexpr std::size_t mib = 1 << 20;

// Each step of a chain makes a buffer, which also feeds a kernel that nothing waits for. A backward
// pass has this shape.
std::pair<std::vector<KernelSpec>, std::vector<BufferSpec>> chain_with_leaves(std::size_t length) {
  std::vector<KernelSpec> kernels;
  std::vector<BufferSpec> buffers{{mib, true}};
  for (BufferIndex last = 0; kernels.size() < 2 * length; last = buffers.size() - 2) {
    kernels.push_back({{{last}}, {}, {buffers.size()}});
    kernels.push_back({{{buffers.size()}}, {}, {buffers.size() + 1}});
    buffers.push_back({mib});
    buffers.push_back({1, false, true});
  }
  return {kernels, buffers};
}

TEST(KernelPlan, WaitsForReuseKeepThePeakNearThatOfOneStream) {
  auto [kernels, buffers] = chain_with_leaves(100);
  buffers[0].bytes = 20 * mib;
  const KernelPlan serial = KernelPlan::of(kernels, buffers, 1, true);
  const KernelPlan spread = KernelPlan::of(kernels, buffers, 8, true);
  EXPECT_LE(serial.peak_bytes, (22 * mib) + 100);
  EXPECT_LE(spread.peak_bytes, serial.peak_bytes * 3 / 2);
  // Each leaf may still run beside the chain's next step.
  const graph::HappensBefore order(spread.assignment);
  for (OpIndex leaf = 1; leaf + 1 < kernels.size(); leaf += 2) {
    EXPECT_FALSE(order.holds(leaf, leaf + 1)) << leaf;
  }
}

TEST(KernelPlan, ReuseAddsNoWaitWhileMemoryIsAmple) {
  auto [kernels, buffers] = chain_with_leaves(10);
  buffers[0].bytes = 1000 * mib;
  const graph::HappensBefore order(KernelPlan::of(kernels, buffers, 16, true).assignment);
  EXPECT_FALSE(order.holds(1, kernels.size() - 2));
}

TEST(KernelPlan, InterleavedColumnsAreWrittenAtOnce) {
  const auto columns = [](std::int64_t first, std::int64_t count) {
    return BufferPart{1, 4 * first, 4, {8, count}, {40, 4}};
  };
  const std::vector<KernelSpec> kernels{{{}, {}, {0}},
                                        {{{0}}, {columns(0, 4)}},
                                        {{{0}}, {columns(4, 6)}},
                                        {{columns(3, 1)}},
                                        {{columns(9, 2)}}};  // This wraps into the next row.
  const KernelPlan plan = KernelPlan::of(kernels, {{4}, {324}}, 8, true);
  const graph::HappensBefore order(plan.assignment);
  EXPECT_FALSE(order.holds(1, 2));
  EXPECT_TRUE(order.holds(1, 3) && !order.holds(2, 3));
  EXPECT_TRUE(order.holds(1, 4) && order.holds(2, 4));
  EXPECT_EQ(plan.allocates[0], std::vector<BufferIndex>{1});
}

TEST(KernelPlan, EachBufferLivesFromBeforeItsUsersUntilAfterThem) {
  for (unsigned seed = 0; seed < 200; ++seed) {
    std::mt19937 random(seed);
    std::vector<KernelSpec> kernels(60);
    std::vector<BufferSpec> buffers{{(1 + (random() % 20)) * mib, true}};
    std::vector<std::vector<OpIndex>> users(1);
    for (OpIndex i = 0; i < kernels.size(); ++i) {
      const auto recent = [&] {
        const BufferIndex buffer = buffers.size() - 1 - (random() % std::min(buffers.size(), 6UL));
        users[buffer].push_back(i);
        return BufferPart{buffer, static_cast<std::int64_t>(random() % 4), 1};
      };
      kernels[i].reads = {recent()};
      if (random() % 3 == 0) kernels[i].makes = {buffers.size()};
      users.emplace_back(kernels[i].makes.size(), i);
      buffers.push_back({4 + (random() % (4 * mib)), false, random() % 10 == 0});
      kernels[i].writes = {recent()};
    }
    const bool has_pools = seed % 2 == 0;
    const KernelPlan plan = KernelPlan::of(kernels, buffers, 8, has_pools);
    const graph::HappensBefore order(plan.assignment);
    std::vector<std::optional<OpIndex>> makers(buffers.size());
    for (OpIndex i = 0; i < kernels.size(); ++i) {
      for (const OpIndex earlier : plan.needs[i]) ASSERT_TRUE(order.holds(earlier, i));
      for (const BufferIndex buffer : kernels[i].makes) makers[buffer] = i;
      for (const BufferIndex buffer : plan.allocates[i]) makers[buffer] = i;
      for (const BufferIndex buffer : plan.frees[i]) {
        ASSERT_TRUE(makers[buffer] && !buffers[buffer].is_kept);
        const auto& steps = plan.assignment.steps;
        ASSERT_TRUE(!has_pools || steps[*makers[buffer]].stream == steps[i].stream);
        for (const OpIndex user : users[buffer]) ASSERT_TRUE(user != i && order.holds(user, i));
      }
    }
    for (BufferIndex buffer = 1; buffer < buffers.size(); ++buffer) {
      for (const OpIndex user : users[buffer]) {
        ASSERT_TRUE(makers[buffer] && order.holds(*makers[buffer], user));
      }
    }
    EXPECT_LE(plan.peak_bytes, KernelPlan::of(kernels, buffers, 1, has_pools).peak_bytes * 3 / 2);
  }
}

}  // namespace
}  // namespace headrace::test
