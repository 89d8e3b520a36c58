// Threads as ranks, with tensors on the device that the environment names.
#include <array>
#include <latch>
#include <map>

#include "headrace/dist_tensor.h"
#include "shard/reshard_executor.h"
#include "shardings.h"
#include "support/ranks.h"

namespace headrace::test {
namespace {

using namespace std::chrono_literals;
using Values = std::vector<double>;

const CallOptions blocking{.blocking = true};

// Divisible by the size of any axis, so that averages are exact.
double value_of(std::int64_t element) { return 720.0 * static_cast<double>((element * 37) % 1009); }

// A rank's term of `value`. Each is different, so a term that is dropped or doubled shows.
double term_of(double value, const Sharding& sharding, const Dims& coordinate) {
  for (std::size_t axis = 0; axis < coordinate.size(); ++axis) {
    const auto* partial = std::get_if<Partial>(&sharding.placements()[axis]);
    if (partial == nullptr) continue;
    const auto size = static_cast<double>(sharding.mesh().shape()[axis]);
    const auto index = static_cast<double>(coordinate[axis]);
    if (partial->reduction == Reduction::max) {
      value -= 720 * (size - 1 - index);
    } else {
      value = (partial->reduction == Reduction::sum ? value / size : value) +
              (720 * (size - 1 - (2 * index)));
    }
  }
  return value;
}

DistTensor distributed(const Dims& shape, const Sharding& sharding, int rank, Device device,
                       bool transposed = false) {
  Values values;
  for (const std::int64_t element : elements_held(sharding, shape, rank)) {
    values.push_back(term_of(value_of(element), sharding, coordinate_of(sharding.mesh(), rank)));
  }
  const Dims due = sharding.local_shape(shape, rank);
  Values stored = values;
  Tensor local = Tensor::over(stored.data(), DType::f64, due);
  if (transposed) {
    local.strides = row_major_strides({due.rbegin(), due.rend()}, DType::f64);
    std::ranges::reverse(local.strides);
    assign(local, Tensor::over(values.data(), DType::f64, due));
  }
  // Pinned, since the ranks of one process would wait for each other's blocks of staging memory.
  const Tensor memory = test_device().is_host() || !device.is_host()
                            ? empty(DType::f64, due, device)
                            : empty_pinned(DType::f64, due, test_device());
  const auto bytes = std::as_bytes(std::span(stored));
  fill(memory, {bytes.begin(), bytes.end()});
  return {{memory.data, DType::f64, due, local.strides, device, memory.owner}, shape, sharding};
}

// Checks each replica of what the ranks hold, with its terms reduced.
void expect_whole(const Dims& shape, const Sharding& sharding, const std::vector<Values>& held) {
  std::map<std::pair<Dims, std::int64_t>, double> whole;
  for (const int rank : sharding.mesh().ranks()) {
    Dims replica = coordinate_of(sharding.mesh(), rank);
    double weight = 1;
    bool takes_max = false;
    for (std::size_t axis = 0; axis < replica.size(); ++axis) {
      const Placement& placement = sharding.placements()[axis];
      if (placement != Placement()) replica[axis] = 0;
      takes_max = takes_max || placement == Placement(Partial{Reduction::max});
      if (placement == Placement(Partial{Reduction::average})) {
        weight *= static_cast<double>(sharding.mesh().shape()[axis]);
      }
    }
    const Indices elements = elements_held(sharding, shape, rank);
    const Values& values = held[static_cast<std::size_t>(rank)];
    ASSERT_EQ(values.size(), elements.size()) << "on rank " << rank;
    for (std::size_t i = 0; i < values.size(); ++i) {
      const auto [sum, is_new] = whole.emplace(std::pair(replica, elements[i]), values[i] / weight);
      if (is_new) continue;
      sum->second =
          takes_max ? std::max(sum->second, values[i]) : sum->second + (values[i] / weight);
    }
  }
  for (const auto& [place, value] : whole) ASSERT_NEAR(value, value_of(place.second), 1e-6);
}

struct Case {
  Dims shape;
  Sharding from;
  Sharding to;
  bool transposed;
  bool from_host;
  std::vector<Values> held;
};

Case random_case(Random& random, const Mesh& mesh, const Mesh& other, int size) {
  static constexpr std::array kinds{Reduction::sum, Reduction::average, Reduction::max};
  const auto some_kinds = [&] {
    if (random.one_in(2)) return std::span<const Reduction>();
    return random.one_in(3) ? std::span<const Reduction>(kinds).last(1) : std::span(kinds).first(2);
  };
  Dims shape = small_shape(random);
  Sharding from = random_sharding(random, mesh, shape.size(), some_kinds());
  Sharding to =
      random_sharding(random, random.one_in(2) ? mesh : other, shape.size(), some_kinds());
  return {std::move(shape), std::move(from),  std::move(to),
          random.one_in(3), random.one_in(4), std::vector<Values>(static_cast<std::size_t>(size))};
}

Device device_of(const Group& group) {
  const Device device = test_device();
  return device.is_host() ? device : Device(device.backend().name, group.rank());
}

class RandomCopies : public testing::TestWithParam<std::size_t> {};

TEST_P(RandomCopies, KeepTheValue) {
  const bool is_quick = test_device().is_host() && !sanitized;
  const int size = test_device().is_host() ? 6 : 4;
  Random random(GetParam());
  std::vector<std::vector<Case>> batches;
  for (int meshes = 0; meshes < (is_quick ? 4 : 2); ++meshes) {
    const Mesh mesh = random_mesh(random, size);
    const Mesh other = random_mesh(random, size);
    for (const int count : {1, 1, 1, is_quick ? 25 : 6}) {
      auto& batch = batches.emplace_back();
      for (int i = 0; i < count; ++i) batch.push_back(random_case(random, mesh, other, size));
    }
  }
  on_ranks(size, [&](const Group& group) {
    const Resharder resharder(group, {.round_bytes = GetParam()});
    const int rank = group.rank();
    std::vector<Copied<std::vector<DistTensor>>> copies;
    for (const auto& batch : batches) {
      std::vector<DistTensor> tensors;
      for (const Case& each : batch) {
        const Device device = each.from_host && batch.size() > 1 ? Device() : device_of(group);
        tensors.push_back(distributed(each.shape, each.from, rank, device, each.transposed));
      }
      const Device device = batch.front().transposed ? Device() : device_of(group);
      std::vector<DistTensor> results;
      for (const Case& each : batch) {
        results.push_back(distributed(each.shape, each.to, rank, device));
        fill(results.back().local, Bytes(results.back().local.bytes(), std::byte{0xFF}));
      }
      copies.push_back({results, resharder.copy(results, tensors)});
    }
    for (std::size_t i = 0; i < batches.size(); ++i) {
      copies[i].task.wait();
      for (std::size_t j = 0; Case& each : batches[i]) {
        each.held[static_cast<std::size_t>(rank)] = values_of<double>(copies[i].value[j++].local);
      }
    }
    resharder.close();
  });
  for (const auto& batch : batches) {
    for (const Case& each : batch) {
      SCOPED_TRACE(describe_plan(DType::f64, each.shape, each.from, each.to, 0));
      ASSERT_NO_FATAL_FAILURE(expect_whole(each.shape, each.to, each.held));
    }
  }
}

// The size of a round, which is also the seed.
INSTANTIATE_TEST_SUITE_P(RoundSizes, RandomCopies, testing::Values(0, 500, 4000));

const Mesh& trio() {
  static const Mesh mesh({0, 1, 2});
  return mesh;
}

void expect_as_distributed(const Copied<DistTensor>& copied, int rank) {
  copied.task.wait();
  const DistTensor& result = copied.value;
  EXPECT_EQ(values_of<double>(result.local),
            values_of<double>(distributed(result.shape, result.sharding, rank, {}).local));
}

TEST(Copy, EachSingleCollectiveTakesSeveralRounds) {
  on_ranks(3, [](const Group& group) {
    const Resharder resharder(group, {.round_bytes = 200});
    const Mesh turned({2, 0, 1});
    const std::pair<Sharding, Sharding> pairs[] = {
        {{turned, {Shard{1}}}, {turned, {Replicate()}}},
        {{turned, {Partial()}}, {turned, {Shard{1}}}},
        {{turned, {Partial{Reduction::max}}}, {turned, {Replicate()}}},
        {{Mesh({1}), {Replicate()}}, {turned, {Replicate()}}},
        {{Mesh({1}), {Replicate()}}, {Mesh({2, 0}), {Replicate()}}}};
    for (const auto& [from, to] : pairs) {
      for (const Device device : {device_of(group), Device()}) {
        const DistTensor tensor = distributed({5, 9, 2}, from, group.rank(), device_of(group));
        expect_as_distributed(tensor.copy_to(resharder, to, device), group.rank());
      }
    }
  });
}

TEST(Copy, ReplicasShareALargeTensorAndABystanderIsNotNeeded) {
  on_ranks(4, [](const Group& group) {
    if (group.rank() == 3) return;
    const Resharder resharder(group, {.round_bytes = 100'000});
    const DistTensor tensor = distributed({131, 257}, {Mesh({0, 2}), {Replicate()}}, group.rank(),
                                          device_of(group), true);
    expect_as_distributed(tensor.copy_to(resharder, {Mesh({1}), {Shard{0}}}), group.rank());
  });
}

class MeasuringTransport final : public shard::HostTransport {
 public:
  MeasuringTransport() : HostTransport({}) {}

  void call(const Group& group, Request request) override {
    ++calls;
    longest_side = std::max({longest_side, bytes_of(request.in), bytes_of(request.out)});
    HostTransport::call(group, request);
  }

  int calls = 0;
  std::size_t longest_side = 0;
};

TEST(ReshardExecutor, BoundsRoundsAndSharesThemAmongSmallTensors) {
  constexpr std::size_t round_bytes = 2000;
  on_ranks(3, [](const Group& group) {
    const int rank = group.rank();
    shard::SubgroupCache subgroups(group, trio());
    const auto measure = [&](const Dims& shape, const Sharding& from, const Sharding& to,
                             std::size_t count) {
      MeasuringTransport transport;
      shard::Scratch sums;
      shard::ReshardExecutor executor(transport, subgroups, sums, round_bytes, count);
      const shard::ReshardPlan plan({DType::f64, shape, from, to, round_bytes}, rank);
      for (std::size_t i = 0; i < count; ++i) {
        executor.add(plan, distributed(shape, to, rank, {}).local,
                     distributed(shape, from, rank, {}).local);
      }
      executor.flush();
      // Each transfer's share of a round is rounded up to an element.
      EXPECT_LE(transport.longest_side, round_bytes + (3 * sizeof(double))) << plan.describe();
      return transport.calls;
    };
    const Sharding shardings[] = {{trio(), {Shard{0}}},    {trio(), {Shard{2}}},
                                  {trio(), {Replicate()}}, {trio(), {Partial()}},
                                  {Mesh({1}), {Shard{0}}}, {Mesh({2, 0}), {Replicate()}}};
    for (const Sharding& from : shardings) {
      for (const Sharding& to : shardings) measure({4, 5, 90}, from, to, 1);
    }
    EXPECT_EQ(measure({6}, shardings[0], shardings[2], 40), 1);
    EXPECT_EQ(measure({4, 5, 90}, shardings[2], shardings[0], 1), 0);
  });
}

TEST(Copy, ToAnotherDeviceNeedsNoGroup) {
  const DistTensor tensor = distributed({7, 2}, {trio(), {Shard{0}}}, 2, test_device(), true);
  const auto copied = tensor.copy_to(Device());
  EXPECT_TRUE(copied.value.local.device.is_host());
  EXPECT_EQ(copied.value.sharding, tensor.sharding);
  expect_as_distributed(copied, 2);
}

TEST(Copy, ALaterCallWaitsForNoOtherRankAndFollowsTheWritersOfItsSource) {
  std::latch started(1);
  on_ranks(3, [&](const Group& group) {
    const Resharder resharder(group);
    const Sharding to(trio(), {Shard{1}});
    const DistTensor right =
        distributed({4, 5}, {trio(), {Partial()}}, group.rank(), device_of(group));
    DistTensor tensor = right.copy_to(resharder, right.sharding, {}, blocking).value;
    std::ignore = tensor.copy_to(resharder, to, {}, blocking);
    fill(tensor.local, Bytes(tensor.local.bytes()));

    if (group.rank() != 0) started.wait();
    const Stream producer(device_of(group));
    copy(tensor.local, right.local, {producer});
    const auto copied = tensor.copy_to(resharder, to);
    if (group.rank() == 0) {
      EXPECT_TRUE(is_held(copied.task));
      started.count_down();
    }
    expect_as_distributed(copied, group.rank());
  });
}

TEST(Copy, ARankAtOddsIsNamedAndAllMayGoOn) {
  using Stray = std::function<void(std::vector<DistTensor>&, std::vector<Sharding>&)>;
  const std::pair<const char*, Stray> strays[] = {
      {"rank 1 called copy_to of tensor 1, F64[6, 5] from (Shard(0)) on [0, 1, 2] to (Shard(1))",
       [](auto&, auto& to) { to[1] = {trio(), {Shard{1}}}; }},
      {"rank 1 called copy_to of tensor 1, F64[7, 5]",
       [](auto& tensors, auto&) { tensors[1].shape[0] = 7; }},
      {"rank 1 called copy_to of tensor 0, I64",
       [](auto& tensors, auto&) { tensors[0].local.dtype = DType::i64; }},
      {"rank 1 called copy_to of bias", [](auto& tensors, auto&) { tensors[1].name = "bias"; }},
      {"rank 1 called copy_to of 1 tensors",
       [](auto& tensors, auto& to) {
         tensors.pop_back();
         to.pop_back();
       }},
      {"rank 1 holds F64[1, 5] of tensor 1, but (Shard(0)) on [0, 1, 2] gives it F64[2, 5]",
       [](auto& tensors, auto&) { tensors[1].local.shape[0] = 1; }}};
  on_ranks(3, [&](const Group& group) {
    const Resharder resharder(group);
    const DistTensor tensor =
        distributed({6, 5}, {trio(), {Shard{0}}}, group.rank(), device_of(group));
    const Sharding whole(trio(), {Replicate()});
    for (const auto& stray : strays) {
      std::vector tensors(2, tensor);
      std::vector to(2, whole);
      if (group.rank() == 1) stray.second(tensors, to);
      EXPECT_TRUE(throws(Kind::ranks, stray.first,
                         [&] { std::ignore = resharder.copy_to(tensors, to, {}, blocking); }));
    }
    expect_as_distributed(tensor.copy_to(resharder, whole), group.rank());
  });
}

TEST(Copy, RanksThatMixUpTwoKnownCopiesGetNoResult) {
  on_ranks(3, [&](const Group& group) {
    const Resharder resharder(group);
    const DistTensor tensor =
        distributed({6}, {trio(), {Shard{0}}}, group.rank(), device_of(group));
    DistTensor other = tensor;
    other.name = "other";
    const Sharding whole(trio(), {Replicate()});
    for (const DistTensor& each : {tensor, other}) {
      std::ignore = each.copy_to(resharder, whole, {}, blocking);
    }
    EXPECT_TRUE(throws(Kind::ranks, "rank 2 called copy_to of other", [&] {
      std::ignore = (group.rank() == 2 ? other : tensor).copy_to(resharder, whole, {}, blocking);
    }));
  });
}

TEST(Copy, ARankThatDoesNotComeIsNamed) {
  std::latch given_up(2);
  on_ranks(3, [&](const Group& group) {
    const Resharder resharder(group);
    const DistTensor tensor =
        distributed({6}, {trio(), {Shard{0}}}, group.rank(), device_of(group));
    const Sharding whole(trio(), {Replicate()});
    std::ignore = tensor.copy_to(resharder, whole, {}, blocking);
    group.barrier();
    if (group.rank() == 1) return given_up.wait();
    EXPECT_TRUE(throws(Kind::ranks, "rank 1", [&] {
      tensor.copy_to(resharder, whole, {}, {.timeout = group.rank() == 0 ? 50ms : 100s})
          .task.wait();
    }));
    given_up.count_down();
  });
}

}  // namespace
}  // namespace headrace::test
