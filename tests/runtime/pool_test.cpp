#include "memory/pool.h"

#include <linux/mempolicy.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <limits>
#include <thread>

#include "headrace/memory.h"
#include "support/support.h"

namespace headrace::test {
namespace {

constexpr std::size_t unit = 64 << 10;

bool is_mapped(std::byte* page) { return msync(page, 1, MS_ASYNC) == 0; }

bool is_pinned(const std::byte* data) {
  std::int32_t pinned = 0;
  mock_device().check(mock_device().backend().is_pinned(0, data, 1, &pinned));
  return pinned != 0;
}

TEST(Pool, ABlockIsChargedWholePagesAndLessThanAQuarterMore) {
  Random random(1);
  for (int i = 0; i < 2000; ++i) {
    const std::size_t bytes = random.below(std::size_t{1} << random.below(45));
    const std::size_t charge = Pool::charge(bytes);
    ASSERT_TRUE(charge >= bytes && charge % page_bytes == 0) << bytes;
    ASSERT_LE(charge, bytes + std::max(bytes / 4, page_bytes));
    ASSERT_EQ(Pool::charge(charge), charge);
  }
}

TEST(Pool, AReturnedBlockIsLentAgainWithItsContentAndPinning) {
  const auto pool = std::make_shared<Pool>(4 * unit);
  Block block = pool->acquire(unit);
  block->pin(mock_device());
  *block->data() = std::byte{7};
  block.reset();
  block = pool->acquire(unit - 100);
  EXPECT_EQ(*block->data(), std::byte{7});
  EXPECT_TRUE(is_pinned(block->data()));
}

TEST(Pool, GrowsToItsBudgetWithPinnedBlocks) {
  const auto pool = std::make_shared<Pool>(3 * unit);
  const Block held = pool->acquire(unit);
  while (pool->grow(unit, mock_device())) {
  }
  EXPECT_EQ(pool->idle_bytes(), 2 * unit);
  EXPECT_TRUE(is_pinned(pool->acquire(unit)->data()));
}

TEST(Pool, ANewBlockPrefersTheNodeOfItsDevice) {
  const auto policy_at = [](const void* address) {
    int policy = -1;
    const unsigned long flags = address != nullptr ? MPOL_F_ADDR : 0;
    return syscall(SYS_get_mempolicy, &policy, nullptr, 0UL, address, flags) == 0 ? policy : -1;
  };
  if (policy_at(nullptr) != MPOL_DEFAULT) GTEST_SKIP() << "memory policies are not ours to set";
  hr_backend table = mock_device().backend();
  table.size = sizeof table;
  table.name = "attached";
  table.numa_node = [](std::int32_t) { return 0; };
  register_backend(table);
  const auto pool = std::make_shared<Pool>(2 * unit);
  const Block anywhere = pool->acquire(unit, mock_device());
  EXPECT_EQ(policy_at(anywhere->data()), MPOL_DEFAULT);
  EXPECT_EQ(policy_at(pool->acquire(unit, Device("attached"))->data()), MPOL_PREFERRED);
}

TEST(Pool, IdleBlocksAreUnpinnedToMakeRoomForAnotherSize) {
  const auto pool = std::make_shared<Pool>(4 * unit);
  Block block = pool->acquire(2 * unit);
  block->pin(mock_device());
  const std::byte* first = block->data();
  block.reset();
  EXPECT_TRUE(is_pinned(first));
  block = pool->acquire_now(3 * unit);
  EXPECT_FALSE(is_pinned(first));
}

TEST(Pool, BlocksAndReservationsShareTheBudget) {
  const auto pool = std::make_shared<Pool>(2 * unit);
  const Block block = pool->acquire_now(unit);
  auto reservation = pool->reserve_now(unit);
  EXPECT_TRUE(throws(Kind::memory, "131072 are in use", [&] { pool->acquire_now(1); }));
  EXPECT_TRUE(throws(Kind::memory, "exhausted", [&] { pool->reserve_now(1); }));
  reservation.reset();
  EXPECT_NO_THROW(pool->acquire_now(unit));
}

TEST(Pool, WhatCanNeverFitIsRefusedRatherThanAwaited) {
  const auto pool = std::make_shared<Pool>(unit);
  EXPECT_TRUE(throws(Kind::memory, "exhausted", [&] { pool->acquire(2 * unit); }));
}

TEST(Pool, AFailedMappingGivesItsRoomBack) {
  constexpr std::size_t vast = std::size_t{1} << 60;
  const auto pool = std::make_shared<Pool>(vast);
  EXPECT_TRUE(throws(Kind::memory, "cannot map", [&] { pool->acquire_now(vast); }));
  EXPECT_NO_THROW(pool->reserve_now(vast));
}

TEST(Pool, ThreadsThatWaitForRoomNeverExceedTheBudget) {
  const auto pool = std::make_shared<Pool>(3 * unit);
  std::atomic<std::size_t> held = 0;
  const auto churn = [&](std::size_t bytes) {
    for (int i = 0; i < 100; ++i) {
      const Block block = pool->acquire(bytes);
      EXPECT_LE(held += bytes, 3 * unit);
      std::this_thread::yield();
      held -= bytes;
    }
  };
  const std::array threads{std::jthread(churn, unit), std::jthread(churn, 2 * unit),
                           std::jthread(churn, unit), std::jthread(churn, 3 * unit)};
}

TEST(Pool, RaisingTheBudgetWakesAWaiter) {
  const auto pool = std::make_shared<Pool>(unit);
  const Block first = pool->acquire(unit);
  const std::jthread waiter([&] { EXPECT_NE(pool->acquire(unit)->data(), first->data()); });
  pool->set_budget(2 * unit);
}

TEST(Pool, ABlockOutlivesItsPoolAndIsAlignedForHugePages) {
  const Block block = std::make_shared<Pool>(huge_page_bytes)->acquire(huge_page_bytes);
  EXPECT_EQ(reinterpret_cast<std::uintptr_t>(block->data()) % huge_page_bytes, 0U);
  EXPECT_EQ(block->data()[huge_page_bytes - 1], std::byte{0});
}

TEST(Pool, AForkedChildInheritsNoStagingMemory) {
  const Block block = std::make_shared<Pool>(unit)->acquire(unit);
  EXPECT_EQ(in_child([&] { EXPECT_FALSE(is_mapped(block->data())); }), 0);
  EXPECT_TRUE(is_mapped(block->data()));
}

TEST(Allocation, ImpossibleShapesAndSizesAreErrors) {
  constexpr std::int64_t most = std::numeric_limits<std::int64_t>::max();
  EXPECT_TRUE(throws(Kind::invalid, "F32[-1]", [] { empty(DType::f32, {-1}); }));
  EXPECT_TRUE(throws(Kind::invalid, "not a possible shape", [] { empty(DType::f32, {most}); }));
  EXPECT_TRUE(throws(Kind::memory, "cpu", [] { empty(DType::u8, {most / 4}); }));
  EXPECT_TRUE(throws(Kind::memory, "budget", [] { empty_pinned(DType::u8, {most}, Device()); }));
}

}  // namespace
}  // namespace headrace::test
