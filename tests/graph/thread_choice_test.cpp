#include "graph/thread_choice.h"

#include <chrono>

#include "support/support.h"

namespace headrace::test {
namespace {

using graph::ThreadChoice;
using Microseconds = std::chrono::duration<double, std::micro>;

ThreadChoice choice_between_10_and_300() { return {Microseconds(10), Microseconds(300)}; }

// Returns how many of 1,000 runs were made in order, given the time of a step each way.
int runs_in_order(ThreadChoice& choice, double ordered, double shared) {
  int count = 0;
  for (int run = 0; run < 1000; ++run) {
    count += choice.in_order() ? 1 : 0;
    choice.note(Microseconds(choice.in_order() ? ordered : shared));
  }
  return count;
}

TEST(ThreadChoice, NeverRunsLongStepsInOrder) {
  ThreadChoice choice = choice_between_10_and_300();
  EXPECT_EQ(runs_in_order(choice, 400, 500), 0);
}

TEST(ThreadChoice, SharesShortStepsOnlyOnceThoughSharingMakesThemLonger) {
  ThreadChoice choice = choice_between_10_and_300();
  EXPECT_EQ(runs_in_order(choice, 1, 40), 999);
}

TEST(ThreadChoice, MostlyTakesTheFasterWayAndFollowsAChange) {
  ThreadChoice choice = choice_between_10_and_300();
  EXPECT_GT(runs_in_order(choice, 30, 60), 950);
  EXPECT_LT(runs_in_order(choice, 100, 50), 50);
  EXPECT_GT(runs_in_order(choice, 20, 50), 900);
}

TEST(ThreadChoice, ForgetsOneSlowRun) {
  ThreadChoice choice = choice_between_10_and_300();
  runs_in_order(choice, 1, 40);
  choice.note(Microseconds(1e6));
  EXPECT_GT(runs_in_order(choice, 1, 40), 900);
}

}  // namespace
}  // namespace headrace::test
