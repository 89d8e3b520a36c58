// Groups on the simulated NCCL whose ranks do not share memory, so that the host's
// engine is a network. Rank r has GPU r.
#include <atomic>
#include <latch>
#include <numeric>
#include <thread>

#include "comm/bootstrap.h"
#include "sim/fresh.h"
#include "support/ranks.h"

namespace headrace::test {
namespace {

using namespace std::chrono_literals;

std::atomic<int> network_calls = 0;  // Only those of rank 0 count.

// Like Gloo, this network takes no pieces and compares no signatures. Shared memory carries it.
class CountingNetwork final : public Engine {
 public:
  CountingNetwork(std::unique_ptr<Engine> carrier, int rank)
      : carrier_(std::move(carrier)), rank_(rank) {}

  [[nodiscard]] Traits traits() const noexcept override { return {"a network"}; }
  [[nodiscard]] bool reduces(DType, Reduction) const noexcept override { return true; }
  void abort(const std::exception_ptr& cause) noexcept override { carrier_->abort(cause); }
  void run(Call& call) override {
    if (rank_ == 0) ++network_calls;
    call.signature = {};
    carrier_->run(call);
  }

 private:
  std::unique_ptr<Engine> carrier_;
  int rank_;
};

class NetworkRendezvous final : public Rendezvous {
 public:
  NetworkRendezvous(std::shared_ptr<Rendezvous> store, std::unique_ptr<Engine> network)
      : store_(std::move(store)), network_(std::move(network)) {}

  void post(const std::string& key, const std::string& value) override { store_->post(key, value); }
  std::optional<std::string> read(const std::string& key) override { return store_->read(key); }
  std::unique_ptr<Engine> network(std::span<const int>, const std::string&) override {
    return std::move(network_);
  }

 private:
  std::shared_ptr<Rendezvous> store_;
  std::unique_ptr<Engine> network_;
};

Tensor ints_on(const Group& group, std::size_t count = 6) {
  return vector_of(std::vector<std::int32_t>(count, 1), gpu(group.rank()));
}

void on_machines(int size, const RankBody& body) {
  const ScopedEnv devices("HEADRACE_SIM_DEVICES", "3");
  on_fresh_driver([&] {
    std::vector<int> ranks(static_cast<std::size_t>(size));
    std::iota(ranks.begin(), ranks.end(), 0);
    const auto on_threads = [&](const auto& work) {
      std::vector<std::jthread> threads;
      threads.reserve(ranks.size());
      for (const int rank : ranks) threads.emplace_back(work, rank);
    };
    const auto store = folder_rendezvous();
    std::vector<std::shared_ptr<Rendezvous>> rendezvous(ranks.size());
    on_threads([&](int rank) {
      PrefixStore keys{store, ranks, "carrier/"};
      rendezvous[static_cast<std::size_t>(rank)] = std::make_shared<NetworkRendezvous>(
          store, std::make_unique<CountingNetwork>(bootstrap_group(keys, {rank, ranks}, {}), rank));
    });
    const ScopedEnv apart("HEADRACE_SHM", "0");
    on_threads([&](int rank) {
      try {
        const Group group(rendezvous[static_cast<std::size_t>(rank)], rank, size);
        EXPECT_EQ(group.engine(), "a network");
        group.all_reduce(ints_on(group)).wait();
        group.barrier();
        body(group);
        group.close();
      } catch (const std::exception& error) {
        ADD_FAILURE() << "rank " << rank << ": " << error.what();
      }
    });
    while (hr_sim_communicators() > 0) std::this_thread::sleep_for(1ms);
  });
}

TEST(Machines, CallsOnADeviceShareTheirCallsToTheNetwork) {
  static constexpr int rounds = 100;
  on_machines(2, [](const Group& group) {
    const Tensor tensor = ints_on(group);
    const int before = network_calls;
    for (int round = 0; round < rounds; ++round) {
      group.all_reduce(tensor, Reduction::max).wait();
      (group.rank() == 0 ? group.send(tensor, 1) : group.receive(tensor, 0)).wait();
      group.all_to_all(tensor, tensor).wait();
    }
    group.barrier();
    EXPECT_LT(network_calls - before, rounds);
  });
}

// Rank 0 makes all its calls at once. The others wait for a comparison after each few.
TEST(Machines, RanksMayBatchTheirCallsDifferently) {
  on_machines(3, [](const Group& group) {
    const Tensor tensor = ints_on(group);
    const Tensor on_host = vector_of(std::vector<std::int32_t>{1}, {});
    for (int call = 1; call <= 6; ++call) {
      group.all_reduce(tensor.slice(0, 0, call));
      if (call == 4) group.all_reduce(on_host);
      if (group.rank() > 0 && call == group.rank()) std::this_thread::sleep_for(300ms);
    }
    group.barrier();
    EXPECT_EQ(values_of<std::int32_t>(tensor), (std::vector{729, 243, 81, 27, 9, 3}));
    EXPECT_EQ(values_of<std::int32_t>(on_host), std::vector{3});
  });
}

TEST(Machines, ACallThatDiffersWithinABatchIsShownFromBothSides) {
  using Stray = std::function<void(const Group&, const Tensor&)>;
  const std::pair<std::string, Stray> strays[] = {
      {"all_reduce(max) of I32[6]",
       [](const Group& group, const Tensor& ints) { group.all_reduce(ints, Reduction::max); }},
      {"all_reduce(sum) of I32[5]",
       [](const Group& group, const Tensor& ints) { group.all_reduce(ints.slice(0, 0, 5)); }},
      {"barrier", [](const Group& group, const Tensor&) { group.barrier(); }}};
  for (const auto& stray : strays) {
    on_machines(3, [&](const Group& group) {
      const Tensor tensor = ints_on(group);
      const auto calls = [&] {
        for (int call = 0; call < 3; ++call) group.all_reduce(tensor, Reduction::min);
        group.rank() == 1 ? stray.second(group, tensor) : void(group.all_reduce(tensor));
        group.all_reduce(tensor, Reduction::min);
        group.barrier();
      };
      EXPECT_TRUE(throws(Kind::ranks,
                         "ranks 0 and 2 called all_reduce(sum) of I32[6] on " +
                             std::string(gpu().backend().name) + "; rank 1 called " + stray.first,
                         calls));
    });
  }
}

TEST(Machines, SharesThatDoNotMatchAreFoundWithinABatch) {
  on_machines(2, [](const Group& group) {
    const Tensor tensor = ints_on(group);
    group.all_to_all(tensor, tensor).wait();
    group.barrier();
    const std::vector outs{ints_on(group, 3), ints_on(group, group.rank() == 0 ? 4 : 3)};
    EXPECT_TRUE(throws(Kind::ranks, "expecting [3, 4]", [&] {
      group.all_reduce(tensor);
      group.all_to_all(outs, tensor);
      group.barrier();
    }));
  });
}

TEST(Machines, AMessageOfTheWrongSizeIsFoundWithinABatch) {
  on_machines(2, [](const Group& group) {
    EXPECT_TRUE(throws(Kind::ranks, "rank 0 sent 3 elements of I32 from a device", [&] {
      const auto pass = [&](const Tensor& tensor) {
        return group.rank() == 0 ? group.send(tensor, 1) : group.receive(tensor, 0);
      };
      for (int message = 0; message < 3; ++message) pass(ints_on(group)).wait();
      pass(ints_on(group, group.rank() == 0 ? 3 : 4)).wait();
      group.all_reduce(ints_on(group), Reduction::sum, {.blocking = true});
      group.receive(vector_of(std::vector<float>(1), {}), 1 - group.rank()).wait();
    }));
  });
}

TEST(Machines, ALateRankIsNamedWithTheCallThatItDidNotMake) {
  std::latch given_up(2);
  on_machines(3, [&](const Group& group) {
    const Tensor tensor = ints_on(group);
    group.all_reduce(tensor, Reduction::min, {.timeout = 10s}).wait();
    if (group.rank() == 1) return given_up.wait();
    EXPECT_TRUE(throws(Kind::ranks, "rank 1 did not come to all_reduce(max)", [&] {
      group.all_reduce(tensor, Reduction::max, {.timeout = 500ms}).wait();
    }));
    given_up.count_down();
  });
}

TEST(Machines, ARankThatLeftIsNamed) {
  on_machines(3, [](const Group& group) {
    if (group.rank() == 2) return;
    EXPECT_TRUE(throws(Kind::ranks, "rank 2 dropped out of all_reduce",
                       [&] { group.all_reduce(ints_on(group)).wait(); }));
  });
}

}  // namespace
}  // namespace headrace::test
