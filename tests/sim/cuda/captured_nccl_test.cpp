// The NCCL engine on a stream that is capturing. Rank r has GPU r.
#include <chrono>
#include <memory>
#include <thread>

#include "comm/channel/engine_registry.h"
#include "cuda/context.h"
#include "nccl/library.h"
#include "sim/fresh.h"
#include "support/ranks.h"

namespace headrace::test {
namespace {

using Ints = std::vector<std::int32_t>;

struct EndlessWait final : CallContext {
  void keep_waiting(std::chrono::nanoseconds /*waited*/, std::span<const int> /*absent*/) override {
  }
  [[nodiscard]] std::chrono::nanoseconds timeout() const override { return std::chrono::hours(1); }
  [[nodiscard]] std::string describe() const override { return "a test's call"; }
};

// One of two, with a graph that sums its tensor with the other's.
struct Rank {
  Rank(int rank, const std::string& unique_id)
      : device("cuda", rank),
        engine(nccl_engine_factory()->open(device, unique_id, rank, 2, context)) {
    const Piece whole{static_cast<std::byte*>(tensor.data), tensor.bytes()};
    const Side side{{&whole, 1}, whole.bytes};
    Call call{.operation = Operation::all_reduce,
              .dtype = DType::i32,
              .in = side,
              .out = side,
              .context = &context,
              .stream = stream.handle()};
    hr_sim_begin_capture(rank, stream.handle());
    engine->run(call);
    graph = hr_sim_end_capture_as_graph();
  }

  void replay() const { EXPECT_TRUE(hr_sim_replay(device.index(), graph, stream.handle())); }

  EndlessWait context;
  Device device;
  Stream stream{device};
  Tensor tensor = vector_of(Ints(3, 1), device);
  std::unique_ptr<Engine> engine;
  hr_graph graph = nullptr;
};

// Every communicator must be freed in the end.
void on_two_ranks(const std::function<void(Rank&, Rank&)>& body) {
  on_fresh_driver([&] {
    const std::string unique_id = nccl_engine_factory()->unique_id(gpu());
    std::optional<Rank> second;
    std::jthread joining([&] { second.emplace(1, unique_id); });
    Rank first(0, unique_id);
    joining.join();
    body(first, *second);
    for (Rank* each : {&first, &*second}) {
      each->engine.reset();
      hr_sim_destroy_graph(each->graph);
    }
    while (hr_sim_communicators() > 0) std::this_thread::yield();
  });
}

TEST(CapturedNccl, EachReplayIsCollectiveAndTheGraphKeepsItsCommunicator) {
  on_two_ranks([](Rank& first, Rank& second) {
    EXPECT_EQ(values_of<std::int32_t>(first.tensor), Ints(3, 1));
    for (const std::int32_t sum : {2, 4, 8}) {
      first.replay();
      EXPECT_TRUE(is_held(submit(first.stream, {})));
      second.replay();
      for (Rank* each : {&first, &second}) {
        each->stream.synchronize();
        EXPECT_EQ(values_of<std::int32_t>(each->tensor), Ints(3, sum));
        each->engine.reset();
      }
    }
    EXPECT_EQ(hr_sim_communicators(), 2U);
  });
}

TEST(CapturedNccl, AnAbortEndsAReplayThatWaitsForAnotherRank) {
  on_two_ranks([](Rank& first, Rank& /*second*/) {
    first.replay();
    const Task replayed = submit(first.stream, {});
    EXPECT_TRUE(is_held(replayed));
    first.engine->abort(std::make_exception_ptr(std::runtime_error("given up")));
    replayed.wait();
  });
}

TEST(Simulator, ACommunicatorMayNotEndBeforeItsGraphs) {
  on_fresh_driver([] {
    const Stream stream(gpu());
    const Tensor tensor = vector_of(Ints{1}, gpu());
    const nccl::Library& library = nccl::library(gpu());
    nccl::Handle communicator = nullptr;
    const auto settle = [&] {
      for (nccl::Result state = nccl::result::in_progress; state == nccl::result::in_progress;) {
        library.CommGetAsyncError(communicator, &state);
      }
    };
    cuda::context_of(0).enter([&] {
      nccl::UniqueId id;
      nccl::Config config{.blocking = 0};
      library.GetUniqueId(&id);
      library.CommInitRankConfig(&communicator, 1, id, 0, &config);
      settle();
      hr_sim_begin_capture(0, stream.handle());
      library.AllReduce(tensor.data, tensor.data, 1, nccl::Type::i32, nccl::Operator::sum,
                        communicator, stream.handle());
      settle();
    });
    hr_graph graph = hr_sim_end_capture_as_graph();
    hr_sim_tolerate_violations();
    EXPECT_NE(library.CommDestroy.unchecked(communicator), nccl::result::success);
    hr_sim_destroy_graph(graph);
    library.CommDestroy(communicator);
    EXPECT_EQ(hr_sim_violations(), 1U);
  });
}

}  // namespace
}  // namespace headrace::test
