// What every engine must do, on the device that HEADRACE_TEST_DEVICE names.
#include <algorithm>
#include <numeric>

#include "support/ranks.h"

namespace headrace::test {
namespace {

using Ints = std::vector<std::int32_t>;
constexpr auto sum = Reduction::sum;
const CallOptions blocking{.blocking = true};

// Differs for every rank and place.
Ints pattern(int rank, std::int64_t count, int salt = 0) {
  Ints values(static_cast<std::size_t>(count));
  for (int i = 0; std::int32_t& value : values) value = (1000 * (rank + 1)) + (7 * i++) + salt;
  return values;
}

Ints summed(int ranks, std::int64_t count, int salt = 0) {
  Ints total(static_cast<std::size_t>(count));
  for (int rank = 0; rank < ranks; ++rank) {
    std::ranges::transform(total, pattern(rank, count, salt), total.begin(), std::plus());
  }
  return total;
}

Tensor zeros(std::int64_t count) { return vector_of(Ints(static_cast<std::size_t>(count))); }

template <typename Make>
std::vector<Tensor> for_each_rank(const Group& group, const Make& make) {
  std::vector<Tensor> tensors;
  tensors.reserve(static_cast<std::size_t>(group.size()));
  for (int rank = 0; rank < group.size(); ++rank) tensors.push_back(make(rank));
  return tensors;
}

Ints at(const std::vector<Tensor>& tensors, int rank) {
  return values_of<std::int32_t>(tensors[static_cast<std::size_t>(rank)]);
}

class Collectives : public testing::TestWithParam<int> {
 protected:
  // None, a few, around what goes at once, and several rounds with a ragged end.
  static void at_each_size(const std::function<void(const Group&, std::int64_t)>& body) {
    on_ranks(GetParam(), [&](const Group& group) {
      for (const std::int64_t count : {0, 1, 8, 9, 700, 2049, 300'007 / group.size()})
        body(group, count);
    });
  }
};

INSTANTIATE_TEST_SUITE_P(Ranks, Collectives, testing::ValuesIn(group_sizes()),
                         testing::PrintToStringParamName());

TEST_P(Collectives, AllReduce) {
  at_each_size([](const Group& group, std::int64_t count) {
    const Tensor tensor = vector_of(pattern(group.rank(), count * group.size()));
    group.all_reduce(tensor, sum, {.blocking = group.rank() % 2 == 0}).wait();
    EXPECT_EQ(values_of<std::int32_t>(tensor), summed(group.size(), count * group.size()));
  });
}

TEST_P(Collectives, ReduceLeavesTheOtherInputsAlone) {
  at_each_size([](const Group& group, std::int64_t count) {
    const int root = group.size() / 2;
    const Tensor tensor = vector_of(pattern(group.rank(), count));
    group.reduce(tensor, root).wait();
    EXPECT_EQ(values_of<std::int32_t>(tensor),
              group.rank() == root ? summed(group.size(), count) : pattern(group.rank(), count));
  });
}

TEST_P(Collectives, Broadcast) {
  at_each_size([](const Group& group, std::int64_t count) {
    const Tensor tensor = vector_of(pattern(group.rank(), count));
    group.broadcast(tensor, group.size() - 1).wait();
    EXPECT_EQ(values_of<std::int32_t>(tensor), pattern(group.size() - 1, count));
  });
}

TEST_P(Collectives, AllGatherIntoAListOrInPlace) {
  at_each_size([](const Group& group, std::int64_t count) {
    const Ints own = pattern(group.rank(), count);
    const auto outs = for_each_rank(group, [&](int) { return zeros(count); });
    const Tensor whole = zeros(count * group.size());
    const auto parts = for_each_rank(
        group, [&](int rank) { return whole.slice(0, rank * count, (rank + 1) * count); });
    const Tensor& own_part = parts[static_cast<std::size_t>(group.rank())];
    copy(own_part, vector_of(own));
    group.all_gather(outs, vector_of(own));
    group.all_gather(whole, own_part).wait();
    for (int rank = 0; rank < group.size(); ++rank) {
      EXPECT_EQ(at(outs, rank), pattern(rank, count));
      EXPECT_EQ(at(parts, rank), pattern(rank, count));
    }
  });
}

TEST_P(Collectives, ReduceScatterOfAListOrInPlace) {
  at_each_size([](const Group& group, std::int64_t count) {
    const auto ins =
        for_each_rank(group, [&](int to) { return vector_of(pattern(group.rank(), count, to)); });
    const Tensor whole = zeros(count * group.size());
    concat(ins, 0, whole);
    const Tensor out = zeros(count);
    const Tensor own_part = whole.slice(0, group.rank() * count, (group.rank() + 1) * count);
    group.reduce_scatter(out, ins);
    group.reduce_scatter(own_part, whole).wait();
    EXPECT_EQ(values_of<std::int32_t>(out), summed(group.size(), count, group.rank()));
    EXPECT_EQ(values_of<std::int32_t>(own_part), values_of<std::int32_t>(out));
  });
}

TEST_P(Collectives, GatherThenScatter) {
  at_each_size([](const Group& group, std::int64_t count) {
    const int root = group.size() - 1;
    auto all = for_each_rank(group, [&](int) { return zeros(count); });
    if (group.rank() != root) all.clear();
    group.gather(all, vector_of(pattern(group.rank(), count)), root);
    std::ranges::reverse(all);
    const Tensor out = zeros(count);
    group.scatter(out, all, root).wait();
    EXPECT_EQ(values_of<std::int32_t>(out), pattern(root - group.rank(), count));
  });
}

TEST_P(Collectives, UnevenAllToAllAndAllGather) {
  at_each_size([](const Group& group, std::int64_t count) {
    const int me = group.rank();
    const auto share = [=](int from, int to) { return count * ((from + (2 * to)) % 3); };
    const auto ins =
        for_each_rank(group, [&](int to) { return vector_of(pattern(me, share(me, to), to)); });
    const auto outs = for_each_rank(group, [&](int from) { return zeros(share(from, me)); });
    const auto gathered = for_each_rank(group, [&](int from) { return zeros(share(from, 0)); });
    group.all_to_all(outs, ins);
    group.all_gather(gathered, ins.front()).wait();
    for (int from = 0; from < group.size(); ++from) {
      EXPECT_EQ(at(outs, from), pattern(from, share(from, me), me));
      EXPECT_EQ(at(gathered, from), pattern(from, share(from, 0)));
    }
  });
}

TEST_P(Collectives, AllToAllMayOverwriteItsInput) {
  at_each_size([](const Group& group, std::int64_t count) {
    const Tensor whole = zeros(count * group.size());
    concat(
        for_each_rank(group, [&](int to) { return vector_of(pattern(group.rank(), count, to)); }),
        0, whole);
    group.all_to_all(whole, whole).wait();
    for (int from = 0; from < group.size(); ++from) {
      EXPECT_EQ(values_of<std::int32_t>(whole.slice(0, from * count, (from + 1) * count)),
                pattern(from, count, group.rank()));
    }
  });
}

TEST_P(Collectives, RanksMayAllSendBeforeAnyReceivesAndTagsMayCross) {
  if (GetParam() == 1) GTEST_SKIP();
  at_each_size([](const Group& group, std::int64_t count) {
    const int next = (group.rank() + 1) % group.size();
    const int last = (group.rank() + group.size() - 1) % group.size();
    const std::vector outs{zeros(count), zeros(count), zeros(count)};
    const std::vector<int> tags{5, 5, 9};
    std::vector<Task> tasks;
    tasks.reserve(tags.size());
    for (int i = 0; const int tag : tags)
      tasks.push_back(group.send(vector_of(pattern(group.rank(), count, i++)), next, tag));
    // A device has one order for all tags.
    for (const std::size_t i :
         test_device().is_host() ? std::array{2U, 0U, 1U} : std::array{0U, 1U, 2U}) {
      group.receive(outs[i], last, tags[i], blocking);
    }
    for (const Task& task : tasks) task.wait();
    for (int i = 0; i < 3; ++i) EXPECT_EQ(at(outs, i), pattern(last, count, i));
  });
}

TEST_P(Collectives, ABatchOfMessagesGoesBothWaysRoundARing) {
  if (GetParam() == 1) GTEST_SKIP();
  on_ranks(GetParam(), [](const Group& group) {
    const int next = (group.rank() + 1) % group.size();
    const int last = (group.rank() + group.size() - 1) % group.size();
    const auto with_gaps = [](const Tensor& dense) {
      return Tensor{dense.data, DType::i32, {dense.shape[0] / 2}, {8}, dense.device, dense.owner};
    };
    for (const std::int64_t count : {700, 0, 2, 100'002}) {
      const auto own = [&](int salt) { return vector_of(pattern(group.rank(), count, salt)); };
      const std::vector outs{zeros(count), zeros(count), zeros(count)};
      const Message sends[] = {{own(0), next}, {with_gaps(own(1)), next}, {own(2), last, 4}};
      const Message receives[] = {{outs[0], last}, {with_gaps(outs[1]), last}, {outs[2], next, 4}};
      group.batch_send_receive(sends, receives, {.blocking = count == 2}).wait();
      Ints even = pattern(last, count, 1);
      for (std::size_t i = 1; i < even.size(); i += 2) even[i] = 0;
      EXPECT_EQ(at(outs, 0), pattern(last, count));
      EXPECT_EQ(at(outs, 1), even);
      EXPECT_EQ(at(outs, 2), pattern(next, count, 2));
    }
    const Message both[] = {{zeros(1), next}};
    EXPECT_TRUE(throws(Kind::invalid, "overlap", [&] { group.batch_send_receive(both, both); }));
    group.barrier();
  });
}

TEST_P(Collectives, AReceiveFromAnyRankTellsWhich) {
  on_ranks(GetParam(), [](const Group& group) {
    const Tensor tensor = vector_of(Ints{group.rank()}, {});
    if (group.rank() != 0) group.send(tensor, 0, 3, blocking);
    int senders = 0;
    for (int i = 1; group.rank() == 0 && i < group.size(); ++i) {
      const auto sender = std::make_shared<int>();
      group.receive(tensor, any_rank, 3, {}, sender).wait();
      EXPECT_EQ(values_of<std::int32_t>(tensor), Ints{*sender});
      senders |= 1 << *sender;
    }
    EXPECT_EQ(senders, group.rank() == 0 ? (1 << group.size()) - 2 : 0);
    group.barrier();
  });
}

TEST_P(Collectives, EachRankMayHaveItsOwnStridesAndNothingBetweenIsTouched) {
  on_ranks(GetParam(), [](const Group& group) {
    Random shapes(1);
    for (std::uint64_t round = 0; round < 12; ++round) {
      const Dims shape = random_shape(shapes);
      const DType moved = random_dtype(shapes);
      const auto make = [&](int rank, DType dtype) {
        const std::uint64_t seed = (100 * round) + static_cast<std::uint64_t>(rank);
        Random layouts(seed);
        return Modelled(Layout::random(layouts, dtype, shape), Place::device, seed);
      };
      Modelled received = make(group.rank(), moved);
      assign(received.model(), make(0, moved).model());
      group.broadcast(received.view(), 0).wait();
      EXPECT_TRUE(received.matches());

      Modelled total = make(group.rank(), DType::u8);
      const Tensor term = empty(DType::u8, shape);
      Bytes highest(term.bytes());
      for (int rank = 0; rank < group.size(); ++rank) {
        assign(term, make(rank, DType::u8).model());
        std::ranges::transform(highest, contents(term), highest.begin(), std::ranges::max);
      }
      assign(total.model(), Tensor::over(highest.data(), DType::u8, shape));
      group.all_reduce(total.view(), Reduction::max).wait();
      EXPECT_TRUE(total.matches());
    }
  });
}

TEST_P(Collectives, BatchesMayMixDtypesAndSizes) {
  on_ranks(GetParam(), [](const Group& group) {
    const int me = group.rank();
    const std::vector batch{vector_of(pattern(me, 3)), vector_of(std::vector{0.5, 1.0 * me}),
                            zeros(0), vector_of(pattern(me, 9000))};
    group.all_reduce(batch).wait();
    EXPECT_EQ(at(batch, 0), summed(group.size(), 3));
    EXPECT_EQ(values_of<double>(batch[1]),
              (std::vector{0.5 * group.size(), group.size() * (group.size() - 1) / 2.0}));
    EXPECT_EQ(at(batch, 3), summed(group.size(), 9000));

    const std::vector parts{vector_of(pattern(me, 2)), vector_of(pattern(me, 5))};
    const std::vector wholes{zeros(2L * group.size()), zeros(5L * group.size())};
    group.all_gather(wholes, parts);
    group.reduce_scatter(parts, wholes, Reduction::average).wait();
    EXPECT_EQ(at(parts, 1), pattern(me, 5));
    EXPECT_EQ(values_of<std::int32_t>(wholes[0].slice(0, 0, 2)), pattern(0, 2));
  });
}

TEST_P(Collectives, EveryReductionWorksWhetherOrNotTheEngineHasIt) {
  on_ranks(GetParam(), [](const Group& group) {
    const int ranks = group.size();
    const auto reduced = [&](auto value, Reduction reduction, DType dtype) {
      const Tensor all =
          vector_of(std::vector(static_cast<std::size_t>(ranks) + 1, value), test_device(), dtype);
      const Tensor rooted = vector_of(std::vector{value}, test_device(), dtype);
      const Tensor part = vector_of(std::vector{value}, test_device(), dtype);
      group.reduce_scatter(part, all.slice(0, 0, ranks), reduction);
      group.reduce(rooted, 0, reduction);
      group.all_reduce(all, reduction).wait();
      const auto result = values_of<decltype(value)>(part).front();
      EXPECT_EQ(values_of<decltype(value)>(all),
                std::vector(static_cast<std::size_t>(ranks) + 1, result));
      EXPECT_EQ(values_of<decltype(value)>(rooted).front(), group.rank() == 0 ? result : value);
      return result;
    };
    using enum Reduction;
    const auto me = static_cast<std::uint8_t>(group.rank());
    EXPECT_EQ(reduced(2.0F, product, DType::f32), 1 << ranks);
    EXPECT_EQ(reduced(2.0 * me, average, DType::f64), ranks - 1);
    EXPECT_EQ(reduced(-me, min, DType::i32), 1 - ranks);
    EXPECT_EQ(reduced(std::uint8_t{200}, average, DType::u8), 200);
    EXPECT_EQ(reduced(static_cast<std::uint16_t>(1 << me), bit_xor, DType::u16), (1 << ranks) - 1);
    EXPECT_EQ(reduced(std::uint8_t{1}, Reduction::sum, DType::boolean), 1);
    EXPECT_EQ(reduced(std::uint8_t{me > 0}, product, DType::boolean), 0);
    EXPECT_EQ(reduced(std::uint16_t{0x4000}, average, DType::bf16), 0x4000);
  });
}

TEST_P(Collectives, SubgroupsKeepTheirOrder) {
  on_ranks(GetParam(), [](const Group& group) {
    std::vector<int> ranks;
    for (int rank = group.size() - 1; rank >= 0; rank -= 2) ranks.push_back(rank);
    for (int again = 0; again < 2; ++again) {
      const auto part = group.subgroup(ranks);
      ASSERT_EQ(part.has_value(), std::ranges::count(ranks, group.rank()) == 1);
      if (!part) continue;
      const Tensor all = zeros(part->size());
      part->all_gather(all, vector_of(Ints{group.rank()})).wait();
      EXPECT_EQ(values_of<std::int32_t>(all), ranks);
    }
    group.barrier();
  });
}

TEST_P(Collectives, CallsKeepTheirOrderAcrossStreamsAndTheBarrierDrainsThem) {
  on_ranks(GetParam(), [](const Group& group) {
    const Stream own(test_device());
    group.all_reduce(zeros(1), sum, blocking);
    const std::vector tensors{vector_of(pattern(group.rank(), 1)),
                              vector_of(pattern(group.rank(), 2)),
                              vector_of(pattern(group.rank(), 3))};
    Gate gate(own);
    const std::vector tasks{group.all_reduce(tensors[0], sum, {.order = {.stream = own}}),
                            group.all_reduce(tensors[1]),
                            group.all_reduce(tensors[2], sum, {.order = {.stream = own}})};
    EXPECT_TRUE(is_held(tasks[1]));
    gate.open();
    group.barrier();
    for (int i = 0; i < 3; ++i) EXPECT_EQ(at(tensors, i), summed(group.size(), i + 1));
  });
}

TEST_P(Collectives, ABlockingCallFollowsPendingCopiesOfItsTensor) {
  on_ranks(GetParam(), [](const Group& group) {
    const Tensor tensor = zeros(50'000);
    copy(tensor, vector_of(pattern(group.rank(), 50'000)));
    group.all_reduce(tensor, sum, blocking);
    EXPECT_EQ(values_of<std::int32_t>(tensor), summed(group.size(), 50'000));
  });
}

TEST_P(Collectives, BadArgumentsAreRefusedAndCountForNothing) {
  on_ranks(GetParam(), [](const Group& group) {
    const Tensor three = zeros(3);
    Tensor expanded = three;
    expanded.strides = {0};
    const Tensor floats = vector_of(std::vector<float>(3));
    const auto refuses = [](std::string_view words, const std::function<void()>& call) {
      return throws(Kind::invalid, words, call);
    };
    if (group.rank() == 0) {
      EXPECT_TRUE(refuses("there is no rank -1", [&] { group.broadcast(three, -1); }));
      EXPECT_TRUE(refuses("F32 has no bxor", [&] {
        group.all_reduce(std::vector{three, floats}, Reduction::bit_xor);
      }));
      EXPECT_TRUE(refuses("overlap", [&] { group.all_reduce(expanded); }));
      EXPECT_TRUE(refuses("overlap", [&] { group.all_reduce(std::vector{three, three}); }));
      EXPECT_TRUE(refuses("does not hold", [&] {
        group.all_gather(for_each_rank(group, [](int) { return zeros(3); }), floats);
      }));
      EXPECT_TRUE(refuses("to itself", [&] { group.send(three, 0); }));
      EXPECT_TRUE(refuses("twice", [&] { std::ignore = group.subgroup(std::array{0, 0}); }));
    }
    group.all_reduce(three).wait();
    group.close();
    EXPECT_TRUE(refuses("closed", [&] { group.all_reduce(three); }));
  });
}

TEST_P(Collectives, RanksThatDisagreeAllHearBothSidesAndGoOn) {
  if (GetParam() == 1) GTEST_SKIP();
  on_ranks(GetParam(), [](const Group& group) {
    const bool odd = group.rank() == 1;
    const Ints before = pattern(group.rank(), 6);
    const Tensor ints = vector_of(before, {});
    const auto as = [&](DType dtype, Dims shape) {
      return Tensor::over(ints.data, dtype, std::move(shape));
    };
    const auto expect = [&](const char* usual, const char* stray, const Task& task) {
      EXPECT_TRUE(throws(Kind::ranks, usual, [&] { task.wait(); }));
      EXPECT_TRUE(throws(Kind::ranks, std::string("rank 1 called ") + stray, [&] { task.wait(); }));
      EXPECT_EQ(values_of<std::int32_t>(ints), before);
    };
    expect("all_reduce(sum) of I32[6]", "all_reduce(max)",
           group.all_reduce(ints, odd ? Reduction::max : sum));
    expect("I32[6]", "all_reduce(sum) of F32[6]",
           group.all_reduce(as(odd ? DType::f32 : DType::i32, {6})));
    expect("I32[6]", "all_reduce(sum) of I32[0]", group.all_reduce(ints.slice(0, 0, odd ? 0 : 6)));
    expect("I32[2, 3]", "broadcast from rank 0 of I32[3, 2]",
           group.broadcast(as(DType::i32, odd ? Dims{3, 2} : Dims{2, 3}), 0));
    expect("from rank 0", "broadcast from rank 1", group.broadcast(ints, odd ? 1 : 0));
    expect("all_reduce", "broadcast", odd ? group.broadcast(ints, 0) : group.all_reduce(ints));
    const auto outs = for_each_rank(
        group, [&](int from) { return vector_of(Ints(odd && from == 0 ? 5 : 6), {}); });
    expect("expecting [6, 6", "all_to_all of I32, sending [6, 6",
           group.all_to_all(outs, std::vector(outs.size(), ints)));

    group.all_reduce(ints, sum, blocking);
    EXPECT_EQ(values_of<std::int32_t>(ints), summed(group.size(), 6));
  });
}

}  // namespace
}  // namespace headrace::test
