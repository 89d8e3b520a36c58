#include "graph/stream_assignment.h"

#include "graph/dependencies.h"
#include "support/support.h"

namespace headrace::test {
namespace {

using graph::HappensBefore;
using graph::NodeSpec;
using graph::StreamAssignment;
using Indices = std::vector<OpIndex>;

std::size_t events_in(const StreamAssignment& assignment) {
  std::size_t events = 0;
  for (const StreamAssignment::Step& step : assignment.steps) events += step.waits.size();
  return events;
}

bool keeps(const StreamAssignment& assignment, const std::vector<NodeSpec>& nodes) {
  const HappensBefore order(assignment);
  for (OpIndex i = 0; i < nodes.size(); ++i) {
    for (const OpIndex earlier : nodes[i].follows) {
      if (!order.holds(earlier, i)) return false;
    }
  }
  return true;
}

TEST(Dependencies, FollowOverlapsAndNotTheOrderOfReaders) {
  const std::vector<graph::Footprint> list{
      {{}, {{0, 100}}},         {{{0, 10}}, {}},          {{{5, 20}}, {}},         {{}, {{8, 9}}},
      {{{8, 9}}, {{100, 101}}}, {{{50, 50}}, {{70, 70}}}, {{{0, 100}}, {{0, 100}}}};
  EXPECT_EQ(graph::dependencies_among(list),
            (std::vector<Indices>{{}, {0}, {0}, {0, 1, 2}, {3}, {}, {0, 1, 2, 3, 4}}));
}

TEST(StreamAssignment, AChainTakesOneStreamAndNoEvent) {
  const StreamAssignment assignment =
      StreamAssignment::of(std::vector<NodeSpec>{{{}}, {{0}}, {{0, 1}}, {{2}}}, 8);
  EXPECT_EQ(assignment.streams.size(), 1U);
  EXPECT_EQ(events_in(assignment), 0U);
}

TEST(StreamAssignment, TheLongerBranchStaysOnTheStreamOfTheForkAndTheJoin) {
  const StreamAssignment assignment =
      StreamAssignment::of(std::vector<NodeSpec>{{{}}, {{0}}, {{0}}, {{2}}, {{1, 3}}}, 8);
  ASSERT_EQ(assignment.streams.size(), 2U);
  EXPECT_EQ(assignment.streams[0].steps, (Indices{0, 2, 3, 4}));
  EXPECT_EQ(events_in(assignment), 2U);
}

TEST(StreamAssignment, BlocksOfBranchesUseTheSameStreamsAgain) {
  std::vector<NodeSpec> nodes{{{}}};
  for (int block = 0; block < 5; ++block) {
    const OpIndex fork = nodes.size() - 1;
    nodes.insert(nodes.end(), 4, {{fork}});
    nodes.push_back({{fork + 1, fork + 2, fork + 3, fork + 4}});
  }
  const StreamAssignment assignment = StreamAssignment::of(nodes, 8);
  EXPECT_EQ(assignment.streams.size(), 4U);
  EXPECT_EQ(events_in(assignment), 5U * 2 * 3);
}

TEST(StreamAssignment, TheCriticalPathIsNotQueuedBehindWhatWasListedFirst) {
  std::vector<NodeSpec> nodes(7);
  for (OpIndex i = 6; i < 12; ++i) nodes.push_back({{i}});
  EXPECT_EQ(StreamAssignment::of(nodes, 2).streams[0].steps, (Indices{6, 7, 8, 9, 10, 11, 12}));
}

TEST(StreamAssignment, RandomAssignmentsKeepEveryDependencyWithNoRedundantEvent) {
  for (std::uint64_t seed = 0; seed < 60; ++seed) {
    SCOPED_TRACE(seed);
    Random random(seed);
    std::vector<NodeSpec> nodes(1 + random.below(30));
    for (OpIndex i = 0; i < nodes.size(); ++i) {
      for (OpIndex earlier = 0; earlier < i; ++earlier) {
        if (random.one_in(2 + i / 2)) nodes[i].follows.push_back(earlier);
      }
      if (random.one_in(8)) nodes[i].priority = -1;
      if (random.one_in(8)) nodes[i].named_stream = random.below(2);
    }
    const std::size_t limit = 1 + random.below(5);
    StreamAssignment assignment = StreamAssignment::of(nodes, limit);
    EXPECT_TRUE(keeps(assignment, nodes));
    EXPECT_LE(assignment.streams.size(), (2 * limit) + 2);
    for (OpIndex i = 0; i < nodes.size(); ++i) {
      const StreamAssignment::LogicalStream& stream =
          assignment.streams[assignment.steps[i].stream];
      EXPECT_EQ(stream.named_stream, nodes[i].named_stream);
      EXPECT_TRUE(stream.named_stream || stream.priority == nodes[i].priority);
      const Indices waits = assignment.steps[i].waits;
      for (const OpIndex removed : waits) {
        std::erase(assignment.steps[i].waits, removed);
        EXPECT_FALSE(keeps(assignment, nodes)) << i << " need not wait for " << removed;
        assignment.steps[i].waits = waits;
      }
    }
  }
}

}  // namespace
}  // namespace headrace::test
