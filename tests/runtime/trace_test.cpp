#include "headrace/trace.h"

#include <array>
#include <map>
#include <nlohmann/json.hpp>
#include <thread>

#include "support/checkpoints.h"
#include "trace/trace_buffer.h"
#include "trace/track_row.h"

namespace headrace::test {
namespace {

struct Shown {
  std::string track;
  std::string name;
  std::size_t bytes;
  bool failed;

  bool operator==(const Shown&) const = default;
};

class Tracing : public WithDirectory {
 protected:
  [[nodiscard]] std::vector<Shown> shown() const {
    std::map<int, std::string> tracks;
    std::vector<Shown> slices;
    const auto trace = nlohmann::json::parse(read_file(path));
    for (const auto& event : trace["traceEvents"]) {
      const auto args = event.value("args", nlohmann::json::object());
      if (event["ph"] == "X") {
        slices.push_back({tracks.at(event["tid"]), event["name"],
                          args.value("bytes", std::size_t{0}), args.value("failed", false)});
      } else if (event["name"] == "thread_name") {
        tracks[event["tid"]] = args["name"];
      }
    }
    return slices;
  }

  const fs::path path = base / "trace.json";
};

TEST_F(Tracing, NamedOpsAndSpansAreOnTheirTracksWhateverBytesNameThem) {
  const Stream stream(Device(), 0, "\"odd\"\n");
  {
    const Trace::Span before("before the trace");
    const Trace trace(path);
    const Trace::Span span("a\\b\xff");
    submit(stream, {.run = [] {}});
    submit(stream, {.run = [] { const Trace::Span inner("inner"); }, .name = "outer", .bytes = 7});
    submit(stream, {.run = [] { throw std::runtime_error("no"); }, .name = "bad"}).settle();
  }
  EXPECT_EQ(shown(), (std::vector<Shown>{{stream.name(), "inner", 0, false},
                                         {stream.name(), "outer", 7, false},
                                         {stream.name(), "bad", 0, true},
                                         {"main", "a\\b\uFFFD", 0, false}}));
}

TEST_F(Tracing, ThreadsMayNoteWhileTracesOpenAndClose) {
  std::array<std::jthread, 2> threads;
  for (std::jthread& thread : threads) {
    thread = std::jthread([](const std::stop_token& stop) {
      for (; !stop.stop_requested(); std::this_thread::sleep_for(std::chrono::microseconds(20))) {
        const Trace::Span span("busy");
      }
    });
  }
  for (int round = 0; round < 20; ++round) {
    {
      const Trace trace(path);
      const Trace::Span span("round");
    }
    ASSERT_EQ(std::ranges::count(shown(), "round", &Shown::name), 1);
  }
}

TEST_F(Tracing, AStreamThatWaitsAtTheFenceShowsAStall) {
  const Stream saving(mock_device());
  const Stream stepping(mock_device());
  const State state{{"a", {{"t", noisy(DType::u8, {4096}, 1, mock_device()), true}}}};
  Checkpointer checkpointer(root, {.snapshot = SnapshotMode::fenced});
  const Shown stall{stepping.name() + " stalls", "fence stall", 0, false};
  std::vector<Shown> slices;
  // Nothing tells when a stream has reached the fence, so a slow machine gets more time.
  for (int step = 0; step < 10 && std::ranges::count(slices, stall) == 0; ++step) {
    Trace trace(path);
    Gate gate(saving);
    const Task saved = checkpointer.save(step, state, {.devices = {{saving}}});
    checkpointer.fence(std::array{stepping});
    EXPECT_FALSE(saved.settle_for(std::chrono::milliseconds(10 << step)));
    gate.open();
    drain();
    trace.close();
    slices = shown();
  }
  EXPECT_EQ(std::ranges::count(slices, stall), 1);
  EXPECT_TRUE(std::ranges::any_of(slices, [](const Shown& each) {
    return each.track.starts_with("mock:0 checkpoint offload") && each.bytes == 4096;
  }));
}

TEST(TraceBuffer, EventsOverTheLimitAreDroppedAndCounted) {
  timeline::TraceBuffer buffer;
  const std::string name(1000, 'x');
  const std::size_t count = timeline::TraceBuffer::max_bytes / name.size();
  buffer.open();
  for (std::size_t i = 0; i < count; ++i) buffer.add({"track", name, {}, {}});
  buffer.close();
  timeline::EventList slices;
  EXPECT_FALSE(buffer.take(slices, {}));
  std::size_t kept = 0;
  slices.for_each([&](const timeline::TraceEvent& slice) { kept += slice.name == name ? 1U : 0U; });
  EXPECT_GT(slices.dropped, 0U);
  EXPECT_EQ(kept + slices.dropped, count);
}

TEST(TrackRow, InsertedIntervalsNestOrAreDisjoint) {
  Random random(1);
  timeline::TrackRow row;
  std::vector<std::pair<std::int64_t, std::int64_t>> taken;
  for (std::int64_t now = 0; now < 3000; now += random.between(0, 3)) {
    const std::int64_t begin = now - random.between(0, 12);
    const bool cuts = std::ranges::any_of(taken, [&](const auto& earlier) {
      return earlier.first < begin && begin < earlier.second;
    });
    ASSERT_EQ(row.try_insert(begin, now), !cuts) << begin << " to " << now;
    if (!cuts) taken.emplace_back(begin, now);
  }
}

TEST(TrackRow, OldGapsAreForgottenButAnEnclosingIntervalStillFits) {
  timeline::TrackRow row;
  constexpr std::int64_t end = 4 * timeline::TrackRow::max_intervals;
  for (std::int64_t at = 0; at < end; at += 2) ASSERT_TRUE(row.try_insert(at, at + 1));
  EXPECT_FALSE(row.try_insert(1, end));
  EXPECT_TRUE(row.try_insert(0, end));
}

}  // namespace
}  // namespace headrace::test
