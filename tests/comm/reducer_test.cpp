#include "headrace/reducer.h"

#include <numeric>

#include "base/errors.h"
#include "support/ranks.h"

namespace headrace::test {
namespace {

using Floats = std::vector<float>;

const ReducerOptions small_buckets{.bucket_bytes = 6000, .first_bucket_bytes = 100};
constexpr std::array<std::size_t, 8> sizes{3000, 1, 0, 777, 16, 1500, 40, 33};

// Multiples of 120, so that averages over up to six ranks are exact.
Floats gradient_of(int rank, int step, std::size_t index) {
  Floats values(sizes.at(index));
  for (int i = 0; float& value : values)
    value = static_cast<float>(120 * (rank + (3 * step) + (i++ % 50) + static_cast<int>(index)));
  return values;
}

std::vector<Reducer::Parameter> parameters() {
  std::vector<Reducer::Parameter> all;
  all.reserve(sizes.size());
  for (const std::size_t size : sizes)
    all.push_back({text("p", all.size()), vector_of(Floats(size))});
  return all;
}

class Averaging : public testing::TestWithParam<int> {};
INSTANTIATE_TEST_SUITE_P(Ranks, Averaging, testing::Values(1, 2, 3),
                         testing::PrintToStringParamName());

TEST_P(Averaging, RanksMayUseAnyParametersInAnyOrder) {
  on_ranks(GetParam(), [](const Group& group) {
    const auto is_used = [](int rank, int step, std::size_t index) {
      return index != 4 &&
             !Random((97 * index) + static_cast<std::size_t>((13 * step) + rank)).one_in(2);
    };
    Reducer reducer(group, parameters(), small_buckets);
    const Stream stream(test_device());
    std::vector<std::size_t> order(sizes.size());
    std::iota(order.begin(), order.end(), 0);
    Random random(static_cast<std::uint64_t>(group.rank()));
    for (int step = 0; step < 6; ++step) {
      std::ranges::shuffle(order, random.engine());
      for (const std::size_t index : order) {
        if (is_used(group.rank(), step, index))
          reducer.ready(index, vector_of(gradient_of(group.rank(), step, index)), stream);
      }
      reducer.note(4, static_cast<Reducer::Notes>(1 << group.rank()));
      const auto outcomes = reducer.finish({&stream, 1});
      stream.synchronize();
      EXPECT_EQ(outcomes[4].notes, (1 << group.size()) - 1);

      for (const std::size_t index : order) {
        Floats expected(sizes.at(index));
        bool used = false;
        for (int rank = 0; rank < group.size(); ++rank) {
          if (!is_used(rank, step, index)) continue;
          used = true;
          std::ranges::transform(expected, gradient_of(rank, step, index), expected.begin(),
                                 std::plus());
        }
        ASSERT_EQ(outcomes[index].averaged, used);
        if (!used) continue;
        const Floats average = values_of<float>(reducer.place(index).view);
        for (std::size_t i = 0; i < expected.size(); ++i)
          ASSERT_FLOAT_EQ(average[i], expected[i] / static_cast<float>(group.size()));
      }
    }
  });
}

TEST_P(Averaging, BucketsStartDuringBackwardFromTheSecondStep) {
  on_ranks(GetParam(), [](const Group& group) {
    Reducer reducer(group, parameters(), small_buckets);
    std::vector<std::size_t> started_early(2);
    for (std::size_t& started : started_early) {
      for (std::size_t index = sizes.size(); index-- > 1;) {
        started += reducer.ready(index, vector_of(gradient_of(0, 0, index))).size();
      }
      reducer.ready(0, vector_of(gradient_of(0, 0, 0)));
      reducer.finish();
    }
    EXPECT_EQ(started_early, (std::vector<std::size_t>{0, 3}));
    EXPECT_EQ(reducer.place(7).bucket, 0);
    EXPECT_EQ(reducer.place(6).bucket, reducer.place(5).bucket);
    EXPECT_EQ(reducer.place(5).offset, 48);
  });
}

TEST_P(Averaging, AViewHasItsParametersStridesAndMayBeGivenBack) {
  on_ranks(GetParam(), [](const Group& group) {
    const Tensor rows = vector_of(Floats{1, 2, 3, 4, 5, 6});
    const Tensor gradient = Tensor::over(rows.data, DType::f32, {2, 3}, rows.device, rows.owner);
    Tensor columns = gradient;
    columns.strides = {4, 8};
    Reducer reducer(group, {{"w", columns}});
    reducer.ready(0, gradient);
    reducer.finish();
    const Tensor view = reducer.place(0).view;
    reducer.ready(0, view);
    EXPECT_TRUE(throws(Kind::invalid, "already has a gradient", [&] { reducer.ready(0, view); }));
    reducer.finish();
    EXPECT_EQ(view.strides, columns.strides);
    const Floats average = values_of<float>(Tensor::over(view.data, DType::f32, {6}, view.device));
    for (std::size_t i = 0; const float expected : {1.F, 4.F, 2.F, 5.F, 3.F, 6.F})
      EXPECT_FLOAT_EQ(average[i++], expected);
  });
}

TEST(Drift, ARankWhoseParameterDiffersIsNamed) {
  on_ranks(3, [](const Group& group) {
    Floats weights(600);
    if (group.rank() == 2) weights.back() = 1;
    const std::vector values{vector_of(Floats(5)), vector_of(weights)};
    Reducer reducer(group, {{"bias", values[0]}, {"weight", values[1]}});
    const Stream stream(test_device());
    EXPECT_TRUE(throws(Kind::ranks, "'weight' on rank 2 differs", [&] {
      for (int step = 0; step < 4; ++step) reducer.finish({&stream, 1}, values);
    }));
  });
}

}  // namespace
}  // namespace headrace::test
