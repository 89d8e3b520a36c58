// How the library behaves towards any vendor's runtime, and when that does not behave.
#include <optional>
#include <set>
#include <thread>

#include "base/errors.h"
#include "headrace/transfer.h"
#include "sim/fresh.h"
#include "transfer/copy_chain.h"

namespace headrace::test {
namespace {

constexpr std::size_t small = 5000;

TEST(Start, AfterAnyFailedCallTheNextTryWorks) {
  constexpr int none_left = 3;
  int failed = 0;
  for (const std::string& call : vendor().calls) {
    // The look-ups are all alike, so the first few stand for the rest.
    for (std::uint64_t nth = 1; nth <= 3; ++nth, ++failed) {
      const int status = in_child([&] {
        fail_call(call, nth);
        const auto failure = attempt([] { const Stream stream(gpu()); });
        if (hr_sim_disarm() == 0) _exit(failure ? 1 : none_left);
        EXPECT_TRUE(vendor().thread_is_untouched == nullptr || vendor().thread_is_untouched());
        const Tensor from = noise_in(Place::device, small, 1);
        const Tensor to = allocate(Place::device, small, gpu());
        concat(std::vector{from.slice(0, 0, 7), from.slice(0, 7, small)}, 0, to).wait();
        EXPECT_TRUE(same(contents(to), noise(small, 1)));
      });
      if (status == none_left) break;
      EXPECT_EQ(status, 0) << call << " number " << nth;
    }
  }
  EXPECT_GE(failed, vendor().failures_at_start);
}

// Were any call to wait for the device, or to copy from pageable memory, it would never return.
TEST(Copies, PageableMemoryNeverMakesACallWaitAndDoneIsNeverEarly) {
  on_fresh_driver([] {
    constexpr std::size_t bytes = 9 << 20;  // two chunks
    const Tensor start = noise_in(Place::pageable, bytes, 1);
    const Tensor there = allocate(Place::device, bytes, gpu());
    const Tensor back = allocate(Place::pageable, bytes, gpu());
    const Order order{.follows = {legacy_stream()}};
    hr_sim_close_gate(0, nullptr);
    const Task tasks[] = {copy(there, start, order), copy(back, there, order)};
    for (const Task& task : tasks) EXPECT_TRUE(is_held(task) && !task.done());
    hr_sim_open_gates();
    while (!tasks[1].done()) std::this_thread::yield();
    EXPECT_TRUE(same(contents(back), noise(bytes, 1)));
  });
}

TEST(Copies, ANamedStreamEndsOnlyWhenPageableMemoryIsFilled) {
  on_fresh_driver([] {
    constexpr std::size_t bytes = 5 << 20;
    for (const Stream& stream : {legacy_stream(), Stream(gpu())}) {
      const Tensor host = allocate(Place::pageable, bytes, gpu());
      const Task task = copy(host, noise_in(Place::device, bytes, 1), {.stream = stream});
      stream.synchronize();
      EXPECT_TRUE(task.done());
      EXPECT_TRUE(same(contents(host), noise(bytes, 1)));
    }
  });
}

TEST(Copies, StagingNeverUnpinsWhateverTheSizes) {
  on_fresh_driver([] {
    const Tensor host = allocate(Place::pageable, 67 << 20, gpu());
    const Tensor there = allocate(Place::device, 67 << 20, gpu());
    const auto before = calls_of(vendor().unpin);
    hr_sim_close_gate(0, nullptr);  // so that the chunks fill the pool
    const Task task = copy(there, host, {.follows = {legacy_stream()}});
    EXPECT_TRUE(is_held(task));
    hr_sim_open_gates();
    for (const std::int64_t bytes : {1 << 20, 3 << 20, 5 << 20, 7 << 20, 6 << 20, 1000}) {
      copy(there.slice(0, 0, bytes), host.slice(0, 0, bytes)).wait();
    }
    EXPECT_EQ(calls_of(vendor().unpin), before);
  });
}

TEST(Copies, DoneFollowsTheStreamThatCopied) {
  on_fresh_driver([] {
    for (std::uint64_t round = 0; round < 20; ++round) {
      const Tensor tensor = noise_in(Place::device, small, round);
      hr_sim_gate_downloads();
      const Moved moved = offload(tensor, {.follows = {legacy_stream()}});
      legacy_stream().synchronize();
      EXPECT_FALSE(moved.task.done());
      hr_sim_open_gates();
      while (!moved.task.done()) std::this_thread::yield();
      EXPECT_TRUE(same(contents(moved.tensor), noise(small, round)));
    }
  });
}

TEST(Copies, AFrameworksWorkIsOrderedBothWaysWithTheLegacyStream) {
  on_fresh_driver([] {
    const Tensor live = noise_in(Place::device, small, 1);
    const Tensor produced = noise_in(Place::device, small, 2);
    const Tensor later = noise_in(Place::device, small, 3);
    hr_sim_close_gate(0, nullptr);
    overwrite(legacy_stream(), live, produced);
    const Moved moved = offload(live, {.follows = {legacy_stream()}});
    moved.task.wait_on(legacy_stream());
    overwrite(legacy_stream(), live, later);
    Stream(gpu()).synchronize();  // ours do not wait for the legacy stream
    hr_sim_open_gates();
    legacy_stream().synchronize();
    EXPECT_TRUE(moved.task.done());
    EXPECT_TRUE(same(contents(moved.tensor), noise(small, 2)));
  });
}

constexpr std::int64_t chunk = CopyChain::chunk_bytes;

TEST(CopyEngine, StaysWithAStreamThatHasACopyReady) {
  on_fresh_driver([] {
    const Tensor there = allocate(Place::device, small, gpu());
    const Tensor here = allocate(Place::pinned, small, gpu());
    const Stream stream(gpu());
    const auto five_copies_with_events_between = [&] {
      for (int i = 0; i < 5; ++i) {
        gpu().check(
            gpu().backend().copy(0, stream.handle(), HR_TO_HOST, here.data, there.data, small));
        submit(stream, {});
      }
    };
    EXPECT_EQ(bytes_ahead_of_a_short_copy(HR_TO_HOST, five_copies_with_events_between), 5 * small);
  });
}

TEST(CopyEngine, AShortCopyWaitsForAtMostTwoChunksOfLongOnesThatAreAllQueuedAtOnce) {
  on_fresh_driver([] {
    constexpr std::int64_t bytes = 4 * chunk;
    const Tensor there = allocate(Place::device, bytes, gpu());
    const Tensor here = allocate(Place::pinned, bytes, gpu());
    const std::pair<std::int64_t, Order> ways[] = {
        {bytes, {}}, {bytes, {.stream = legacy_stream()}}, {chunk / 4, {}}};
    for (const hr_direction direction : {HR_TO_HOST, HR_FROM_HOST}) {
      const Tensor& dst = direction == HR_TO_HOST ? here : there;
      const Tensor& src = direction == HR_TO_HOST ? there : here;
      for (const auto& way : ways) {
        const auto start = [&] {
          const auto& [piece, order] = way;
          for (std::int64_t at = 0; at < bytes; at += piece) {
            copy(dst.slice(0, at, at + piece), src.slice(0, at, at + piece), order);
          }
          EXPECT_EQ(hr_sim_engine_backlog(), bytes);
        };
        EXPECT_LE(bytes_ahead_of_a_short_copy(direction, start), 2 * chunk);
        drain();
      }
    }
  });
}

// Of these three copies, the first ends on the second stream, and the last begins there.
TEST(CopyEngine, AChainedCopyKeepsItsPlaceInANamedStream) {
  on_fresh_driver([] {
    constexpr std::int64_t piece = small;
    constexpr std::int64_t bytes = chunk + piece;
    const Tensor there = allocate(Place::device, bytes, gpu());
    const Tensor here = allocate(Place::pinned, bytes, gpu());
    const Tensor produced = noise_in(Place::device, small, 1);
    const Tensor later = noise_in(Place::device, small, 2);
    for (const std::int64_t begin : {std::int64_t{0}, chunk, std::int64_t{0}}) {
      hr_sim_gate_downloads();
      hr_sim_close_gate(0, nullptr);
      for (const std::int64_t at : {begin, chunk}) {
        overwrite(legacy_stream(), there.slice(0, at, at + piece), produced);
      }
      const Task task = copy(here.slice(0, begin, bytes), there.slice(0, begin, bytes),
                             {.stream = legacy_stream()});
      for (const std::int64_t at : {begin, chunk}) {
        overwrite(legacy_stream(), there.slice(0, at, at + piece), later);
      }
      hr_sim_open_gates();
      legacy_stream().synchronize();
      EXPECT_TRUE(task.done());
      for (const std::int64_t at : {begin, chunk}) {
        EXPECT_TRUE(same(contents(here.slice(0, at, at + piece)), noise(small, 1)));
      }
    }
  });
}

TEST(Failures, AnyFailedCallGivesAnErrorThatNamesItOrTheRightResult) {
  on_fresh_driver([] {
    constexpr std::int64_t pieces = 260;  // a table too large to be an argument
    const Dims shape{2, pieces};
    const Bytes content = noise(2 * pieces, 1);
    const Tensor start = empty(DType::u8, shape);
    fill(start, content);
    const auto columns = [](const Tensor& whole) {
      std::vector<Tensor> all;
      all.reserve(pieces);
      for (std::int64_t i = 0; i < pieces; ++i) all.push_back(whole.slice(1, i, i + 1));
      return all;
    };
    const auto round_trip = [&] {
      const Order order{.stream = Stream(gpu()), .follows = {legacy_stream()}};
      const Tensor joined = empty(DType::u8, shape, gpu());
      const Moved up = reload(start, gpu(), order);
      const Task join = concat(columns(up.tensor), 1, joined);
      const Moved down = offload(joined, order);
      for (const Task& task : {up.task, join, down.task}) task.settle();
      for (const Task& task : {up.task, join, down.task}) task.wait();
      EXPECT_TRUE(same(contents(down.tensor), content));
    };

    round_trip();
    std::set<std::string> reported;
    for (const std::string& call : vendor().calls) {
      fail_each(call, [&] {
        try {
          round_trip();
        } catch (const Error& error) {
          EXPECT_NE(std::string(error.what()).find(call + " gave"), std::string::npos)
              << error.what();
          reported.insert(call);
        }
        drain();
      });
      round_trip();
    }
    for (const std::string& call : vendor().reported_calls) {
      EXPECT_TRUE(reported.contains(call)) << call;
    }

    // A stream waits only for what is still pending.
    const Tensor tensor = allocate(Place::device, small, gpu());
    hr_sim_close_gate(0, nullptr);
    fail_call(vendor().stream_wait);
    const Moved unordered = offload(tensor, {.follows = {legacy_stream()}});
    EXPECT_TRUE(is_held(unordered.task));  // it fails, but not before what it was to follow
    hr_sim_open_gates();
    EXPECT_TRUE(
        throws(Kind::device, vendor().stream_wait + " gave", [&] { unordered.task.wait(); }));
  });
}

TEST(Failures, AFaultFailsEveryPendingTaskAndLaterCallWithTheFirstCause) {
  on_fresh_driver([] {
    const Tensor tensor = noise_in(Place::device, small, 1);
    const hr_backend& table = gpu().backend();
    const Tensor pageable = allocate(Place::pageable, small, gpu());
    const Order order{.follows = {legacy_stream()}};
    hr_sim_close_gate(0, nullptr);
    const Moved down = offload(tensor, order);
    const Task pending[] = {down.task, reload(down.tensor, gpu()).task,
                            copy(pageable, tensor, order),
                            submit(Stream(), {.after = {down.task}, .run = [] { FAIL(); }})};
    hr_sim_fault(0);

    pending[0].settle();
    const std::uint64_t allocations = calls_of(vendor().allocate);
    void* data = nullptr;
    EXPECT_EQ(table.allocate(0, 1, &data), HR_DEVICE_LOST);
    EXPECT_EQ(calls_of(vendor().allocate), allocations);
    const std::string first = table.last_error();
    EXPECT_NE(first.find(vendor().fault), std::string::npos) << first;
    for (const Task& task : pending) EXPECT_TRUE(throws(Kind::device, first, [&] { task.wait(); }));
    EXPECT_TRUE(throws(Kind::device, first, [&] { offload(tensor).task.wait(); }));

    const Tensor elsewhere = empty(DType::u8, {small}, gpu(1));
    fill(elsewhere, noise(small, 2));
    EXPECT_TRUE(same(contents(elsewhere), noise(small, 2)));
  });
}

// The simulator aborts at any call from the child.
TEST(Fork, AChildIsToldWhyAndDropsItsParentsObjectsWithoutTheDriver) {
  on_fresh_driver([] {
    const hr_backend& table = gpu().backend();
    std::optional<Stream> stream(gpu());
    Tensor tensor = noise_in(Place::device, small, 1);
    Moved moved = offload(tensor, {.stream = stream});
    moved.task.settle();
    EXPECT_EQ(in_child([&] {
                EXPECT_EQ(Device::count(backend_name()), 0);
                EXPECT_TRUE(throws(Kind::device, "forked", [] { gpu(); }));
                EXPECT_EQ(table.stream_synchronize(0, nullptr), HR_UNAVAILABLE);
                stream.reset();
                tensor = {};
                moved = {};
              }),
              0);
    EXPECT_TRUE(same(contents(tensor), noise(small, 1)));
  });
}

}  // namespace
}  // namespace headrace::test
