#include "shard/reshard_plan.h"

#include <map>
#include <set>

#include "headrace/dist_tensor.h"
#include "shard/plan_cache.h"
#include "shardings.h"

namespace headrace::test {
namespace {

using shard::ReshardPlan;
using shard::ReshardSpec;
using shard::Transfer;

constexpr std::size_t round_bytes = 1 << 20;

Mesh line_of(int first, int count) {
  std::vector<int> ranks(static_cast<std::size_t>(count));
  std::iota(ranks.begin(), ranks.end(), first);
  return Mesh(ranks);
}

TEST(Sharding, UnevenPiecesAreThoseOfChunk) {
  const Sharding rows(line_of(0, 3), {Shard{0}});
  EXPECT_EQ(rows.regions({7, 2}, 1), (std::vector<Region>{{{3, 0}, {0, 0}, {3, 2}}}));
  EXPECT_EQ(rows.regions({7, 2}, 2), (std::vector<Region>{{{6, 0}, {0, 0}, {1, 2}}}));
  EXPECT_TRUE(rows.regions({4, 2}, 2).empty());
  EXPECT_EQ(rows.local_shape({4, 2}, 2), (Dims{0, 2}));
  EXPECT_EQ(rows.local_shape({4, 2}, 3), Dims{0});
  EXPECT_EQ(Sharding(Mesh({1, 0}), {Shard{-1}}).regions({4}, 0).front().origin, Dims{2});
}

TEST(Sharding, ASplitFactorIsAnOrderIfItCanBeOne) {
  const Mesh mesh({3, 2}, {0, 1, 2, 3, 4, 5});
  const std::vector<Placement> placements{Shard{0, 2}, Shard{0}};
  // Seven rows are 4 and 3 along the second axis, and those are 2, 2, 0 and 1, 1, 1.
  EXPECT_EQ(Sharding(mesh, placements).local_shape({7}, 4), Dims{0});
  EXPECT_EQ(Sharding(mesh, placements).regions({7}, 5), (std::vector<Region>{{{6}, {0}, {1}}}));
  EXPECT_EQ(Sharding(mesh, placements, {0, 1}).local_shape({7}, 4), Dims{1});
  const Sharding alone(mesh, {Shard{0, 2}, Replicate()});
  EXPECT_EQ(alone.regions({12}, 2), (std::vector<Region>{{{2}, {0}, {2}}, {{8}, {2}, {2}}}));
  EXPECT_EQ(alone.replicas(), 2);
}

TEST(Sharding, RefusesWhatIsNone) {
  const Mesh pair({0, 1});
  EXPECT_TRUE(throws(Kind::invalid, "rank 1 twice", [] { Mesh({1, 1}); }));
  EXPECT_TRUE(throws(Kind::invalid, "does not hold", [] { Mesh({2, 2}, {0, 1, 2}); }));
  EXPECT_TRUE(throws(Kind::invalid, "for each axis", [&] { Sharding(pair, {}); }));
  EXPECT_TRUE(throws(Kind::invalid, "split factor", [&] { Sharding(pair, {Shard{0, 0}}); }));
  EXPECT_TRUE(throws(Kind::invalid, "each axis", [&] { Sharding(pair, {Shard{0}}, {1}); }));
  EXPECT_TRUE(throws(Kind::invalid, "dimension 1",
                     [&] { std::ignore = Sharding(pair, {Shard{1}}).local_shape({4}, 0); }));
}

TEST(ReshardPlan, RefusesWhatWouldChangeTheValue) {
  const Mesh mesh({2, 2}, {0, 1, 2, 3});
  const Sharding whole(mesh, {Replicate(), Replicate()});
  const auto refused = [](std::string_view words, DType dtype, const Sharding& from,
                          const Sharding& to) {
    return throws(Kind::invalid, words, [&] { describe_plan(dtype, {4}, from, to, 0); });
  };
  const Sharding mixed(mesh, {Partial(), Partial{Reduction::max}});
  EXPECT_TRUE(refused("order of its reductions", DType::f32, mixed, whole));
  EXPECT_TRUE(refused("a product", DType::f32, whole, {mesh, {Partial{Reduction::product}, {}}}));
  EXPECT_TRUE(
      refused("exact average", DType::i32, {mesh, {Partial{Reduction::average}, {}}}, whole));
  EXPECT_TRUE(refused("has no max", DType::c64, {mesh, {Partial{Reduction::max}, {}}}, whole));
  EXPECT_TRUE(describe_plan(DType::f32, {4}, mixed, mixed, 0).ends_with("keeps 4 elements"));
}

TEST(ReshardPlan, IsASingleCollectiveWhereItCanBe) {
  const Mesh mesh({2, 2}, {0, 1, 2, 3});
  const auto steps = [](const Dims& shape, const Sharding& from, const Sharding& to) {
    const std::string words = describe_plan(DType::f32, shape, from, to, 1);
    return words.substr(words.find('\n') + 3);
  };
  const Sharding rows(mesh, {Shard{0}, Shard{0}});
  const Sharding whole(mesh, {Replicate(), Replicate()});
  const Sharding terms(mesh, {Partial(), Shard{1}});
  EXPECT_EQ(steps({8}, rows, whole), "all_gather among [0, 1, 2, 3]");
  EXPECT_EQ(steps({8}, rows, {mesh, {Shard{0}, Replicate()}}), "all_gather among [0, 1]");
  EXPECT_EQ(steps({8, 3}, terms, {mesh, {Replicate(), Shard{1}}}), "all_reduce(sum) among [1, 3]");
  EXPECT_EQ(steps({8, 3}, terms, {mesh, {Shard{0}, Shard{1}}}), "reduce_scatter(sum) among [1, 3]");
  EXPECT_EQ(steps({8}, {Mesh({4}), {Replicate()}}, whole), "broadcast among [0, 1, 2, 3, 4]");
  EXPECT_EQ(steps({8}, whole, rows), "keeps 2 elements");
  EXPECT_EQ(steps({7, 2}, terms, {mesh, {Shard{0}, Shard{1}}}),
            "reduce_scatter(sum) among [1, 3]\n  keeps 4 elements");
  EXPECT_EQ(steps({5}, rows, whole),
            "keeps 1 elements\n  sends 1 to rank 0, 1 to rank 2, 1 to rank 3\n"
            "  receives 2 from rank 0, 1 from rank 2, 1 from rank 3");
}

TEST(ReshardPlan, RanksAgreeOnEachTransferAndReceiveOnlyWhatTheyLack) {
  constexpr int size = 12;
  Random random(1);
  for (int trial = 0; trial < 500; ++trial) {
    const Dims shape = small_shape(random);
    const Mesh mesh = random_mesh(random, size);
    const Sharding from = random_sharding(random, mesh, shape.size(), {});
    const Mesh other = random.one_in(2) ? mesh : random_mesh(random, size);
    const ReshardSpec spec{DType::u8, shape, from, random_sharding(random, other, shape.size(), {}),
                           round_bytes};
    SCOPED_TRACE(spec.describe());

    std::map<std::pair<int, int>, Indices> sent;
    std::map<std::pair<int, int>, Indices> received;
    for (int rank = 0; rank < size; ++rank) {
      const ReshardPlan plan(spec, rank);
      std::size_t given = 0;
      std::int64_t taken = 0;
      plan.send_recv->each_send(trial, [&](const Transfer& transfer) {
        sent[{rank, transfer.peer}].push_back(transfer.elements.size());
        given += static_cast<std::size_t>(transfer.elements.size());
      });
      plan.send_recv->each_receive(trial, [&](const Transfer& transfer) {
        received[{transfer.peer, rank}].push_back(transfer.elements.size());
        if (transfer.peer != rank) taken += transfer.elements.size();
      });
      const Indices had = elements_held(from, shape, rank);
      const auto lacks = [&](std::int64_t each) { return !std::ranges::binary_search(had, each); };
      ASSERT_EQ(taken, std::ranges::count_if(elements_held(spec.to, shape, rank), lacks));
      ASSERT_LE(given, plan.send_recv->load());
    }
    ASSERT_EQ(sent, received);
  }
}

TEST(ReshardPlan, ReplicasShareTheSending) {
  const auto loads = [](const Dims& shape, const Sharding& to, int tensors) {
    Indices sent(4);
    for (int rank = 0; std::int64_t& total : sent) {
      const ReshardPlan plan({DType::u8, shape, {line_of(0, 4), {Replicate()}}, to, round_bytes},
                             rank++);
      for (int turn = 0; turn < tensors; ++turn) {
        plan.send_recv->each_send(turn,
                                  [&](const Transfer& each) { total += each.elements.size(); });
      }
    }
    return sent;
  };
  EXPECT_EQ(loads({80}, {line_of(4, 8), {Shard{0}}}, 1), Indices(4, 20));
  EXPECT_EQ(loads({80}, {line_of(4, 8), {Replicate()}}, 1), Indices(4, 160));
  EXPECT_EQ(loads({4 << 20}, {line_of(4, 1), {Replicate()}}, 1), Indices(4, 1 << 20));
  EXPECT_EQ(loads({80}, {line_of(4, 1), {Replicate()}}, 8), Indices(4, 160));
}

TEST(ReshardPlan, DoesNotGrowWithRanksThatItNeverMeets) {
  const ReshardSpec spec{DType::f32,
                         {1 << 20, 64},
                         {line_of(0, 4096), {Shard{0}}},
                         {line_of(4096, 2048), {Shard{0}}},
                         round_bytes};
  EXPECT_LT(ReshardPlan(spec, 77).send_recv->footprint(), 256);
}

TEST(PlanCache, KeepsTheLatestThatFit) {
  const auto spec = [](std::int64_t size) {
    return ReshardSpec{
        DType::u8, {size}, {line_of(0, 2), {Shard{0}}}, {line_of(2, 2), {Shard{0}}}, 64};
  };
  shard::PlanCache cache(0, ReshardPlan(spec(2), 0).footprint() * 5 / 2);
  const auto first = cache.plan_for(spec(2));
  const auto second = cache.plan_for(spec(4));
  EXPECT_EQ(cache.plan_for(spec(2)), first);
  cache.plan_for(spec(6));
  EXPECT_EQ(cache.plan_for(spec(2)), first);
  EXPECT_NE(cache.plan_for(spec(4)), second);
}

}  // namespace
}  // namespace headrace::test
