// The rules of backend.h, for the back end that HEADRACE_TEST_DEVICE names.
#include <algorithm>
#include <array>
#include <limits>
#include <numeric>
#include <thread>

#include "conformance/fixture.h"
#include "support/boxes.h"

namespace headrace::test {
namespace {

constexpr std::size_t more_than_any_memory = std::size_t{1} << 60;

TEST_F(Conformance, TableStatesItsAbiSizeNameAndDevices) {
  EXPECT_EQ(table.abi, HR_BACKEND_ABI);
  EXPECT_GE(table.size, offsetof(hr_backend, event_query));
  EXPECT_STRNE(table.name, "");
  std::int32_t count = 0;
  ok(table.device_count(&count));
  EXPECT_GT(count, device);
}

TEST_F(Conformance, AllocationsAreSeparateAndAlignedForFingerprints) {
  std::vector<std::byte*> buffers;
  for (std::size_t size = 1; size < 40; ++size) buffers.push_back(on_device(noise(size, size)));
  for (std::size_t size = 1; size < 40; ++size) {
    EXPECT_EQ(reinterpret_cast<std::uintptr_t>(buffers[size - 1]) % 16, 0U);
    EXPECT_TRUE(same(fetch(buffers[size - 1], size), noise(size, size)));
  }
}

TEST_F(Conformance, RunningOutOfMemoryIsExplainedAndLeavesTheDeviceUsable) {
  void* data = nullptr;
  ASSERT_EQ(table.allocate(device, more_than_any_memory, &data), HR_OUT_OF_MEMORY);
  EXPECT_STRNE(table.last_error(), "");
  EXPECT_TRUE(same(fetch(on_device(pattern), pattern.size()), pattern));
}

TEST_F(Conformance, MemoryComesAndGoesInStreamOrder) {
  ASSERT_EQ(table.allocate_on == nullptr, table.deallocate_on == nullptr);
  if (table.allocate_on == nullptr) GTEST_SKIP() << "the entries are optional";
  void* data = nullptr;
  const hr_status status = table.allocate_on(device, stream, more_than_any_memory, &data);
  if (status == HR_UNAVAILABLE) GTEST_SKIP() << table.last_error();
  EXPECT_EQ(status, HR_OUT_OF_MEMORY);

  const std::byte* source = pinned(pattern);
  std::byte* back = pinned(blank);
  keep_busy(stream);
  ok(table.allocate_on(device, stream, pattern.size(), &data));
  EXPECT_EQ(reinterpret_cast<std::uintptr_t>(data) % 16, 0U);
  ok(table.copy(device, stream, HR_FROM_HOST, data, source, pattern.size()));
  hr_stream other = new_stream();
  ok(table.stream_wait(device, other, record(stream)));
  ok(table.copy(device, other, HR_TO_HOST, back, data, pattern.size()));
  ok(table.deallocate_on(device, other, data));
  ok(table.stream_synchronize(device, other));
  EXPECT_TRUE(same({back, pattern.size()}, pattern));
}

TEST_F(Conformance, LastErrorBelongsToTheCallingThread) {
  void* data = nullptr;
  ASSERT_EQ(table.allocate(device, more_than_any_memory, &data), HR_OUT_OF_MEMORY);
  const char* mine = table.last_error();
  const std::string before = mine;
  std::thread([&] {
    EXPECT_EQ(table.allocate(device, more_than_any_memory + 1, &data), HR_OUT_OF_MEMORY);
    EXPECT_STRNE(table.last_error(), "");
  }).join();
  EXPECT_EQ(mine, before);
}

TEST_F(Conformance, EveryPartOfAPinnedRangeIsPinned) {
  const std::byte* data = pinned(Bytes(4 * page));
  for (const std::size_t offset : {std::size_t{0}, std::size_t{1}, page, (4 * page) - 1}) {
    std::int32_t answer = 0;
    ok(table.is_pinned(device, data + offset, (4 * page) - offset, &answer));
    EXPECT_NE(answer, 0) << offset;
  }
}

TEST_F(Conformance, ARangeIsPinnedOnlyWhileAllOfItIs) {
  if (test_device().is_host()) GTEST_SKIP() << "the host can copy from any memory";
  const std::unique_ptr<void, void (*)(void*)> data(std::aligned_alloc(page, 2 * page), std::free);
  const auto is_pinned = [&](std::size_t bytes) {
    std::int32_t answer = 0;
    ok(table.is_pinned(device, data.get(), bytes, &answer));
    return answer != 0;
  };
  EXPECT_FALSE(is_pinned(page));
  ok(table.pin(device, data.get(), page));
  EXPECT_TRUE(is_pinned(page));
  EXPECT_FALSE(is_pinned(page + 1));
  ok(table.unpin(device, data.get()));
  EXPECT_FALSE(is_pinned(page));
}

TEST_F(Conformance, CopiesMoveExactlyTheirBytesAtAnyAlignment) {
  const std::byte* source = pinned(pattern);
  for (const std::size_t bytes : {1U, 15U, 16U, 4097U}) {
    for (const std::size_t shift : {0U, 1U, 7U}) {
      std::byte* first = on_device(blank);
      std::byte* second = on_device(blank);
      std::byte* back = pinned(blank);
      ok(table.copy(device, stream, HR_FROM_HOST, first + shift, source + 3, bytes));
      ok(table.copy(device, stream, HR_WITHIN_DEVICE, second + 5, first + shift, bytes));
      ok(table.copy(device, stream, HR_TO_HOST, back + shift, second + 5, bytes));
      ok(table.stream_synchronize(device, stream));

      Bytes expected = blank;
      std::memcpy(&expected[shift], &pattern[3], bytes);
      EXPECT_TRUE(same({back, blank.size()}, expected));
      EXPECT_TRUE(same(fetch(first, blank.size()), expected));
    }
  }
}

TEST_F(Conformance, AStreamRunsItsWorkInOrder) {
  constexpr std::size_t hops = 50;
  constexpr std::size_t bytes = 100;
  std::byte* slots = on_device(pattern);
  keep_busy(stream);
  for (std::size_t at = 0; at < hops * bytes; at += bytes) {
    ok(table.copy(device, stream, HR_WITHIN_DEVICE, slots + at + bytes, slots + at, bytes));
  }
  EXPECT_TRUE(same(fetch(slots + (hops * bytes), bytes), std::span(pattern).first(bytes)));
}

TEST_F(Conformance, AnyPriorityGivesAWorkingStream) {
  using Limits = std::numeric_limits<std::int32_t>;
  for (const std::int32_t priority : {Limits::min(), -1, 1, Limits::max()}) {
    hr_stream other = new_stream(priority);
    std::byte* out = pinned(blank);
    ok(table.copy(device, other, HR_TO_HOST, out, on_device(pattern), pattern.size()));
    ok(table.stream_synchronize(device, other));
    EXPECT_TRUE(same({out, pattern.size()}, pattern)) << priority;
  }
}

TEST_F(Conformance, WorkOnADestroyedStreamStillRuns) {
  const std::byte* source = on_device(pattern);
  std::byte* out = pinned(blank);
  hr_stream doomed = nullptr;
  ok(table.stream_create(device, 0, &doomed));
  keep_busy(doomed);
  ok(table.copy(device, doomed, HR_TO_HOST, out, source, pattern.size()));
  hr_event end = record(doomed);
  ok(table.stream_destroy(device, doomed));
  ok(table.event_synchronize(device, end));
  EXPECT_TRUE(same({out, pattern.size()}, pattern));
}

TEST_F(Conformance, AStreamThatWaitsForAnEventSeesTheWorkBeforeIt) {
  const std::byte* source = pinned(pattern);
  std::byte* shared = on_device(blank);
  hr_stream producer = new_stream();
  keep_busy(producer);
  ok(table.copy(device, producer, HR_FROM_HOST, shared, source, pattern.size()));
  ok(table.stream_wait(device, stream, record(producer)));
  EXPECT_TRUE(same(fetch(shared, pattern.size()), pattern));
}

TEST_F(Conformance, AWaitBindsToTheLatestRecordOfAReusedEvent) {
  std::byte* shared = on_device(blank);
  hr_stream producer = new_stream();
  hr_event event = record(stream);
  for (std::uint64_t round = 0; round < 3; ++round) {
    ok(table.event_synchronize(device, event));
    const Bytes content = noise(blank.size(), round);
    const std::byte* source = pinned(content);
    keep_busy(producer);
    ok(table.copy(device, producer, HR_FROM_HOST, shared, source, content.size()));
    ok(table.event_record(device, event, producer));
    ok(table.stream_wait(device, stream, event));
    EXPECT_TRUE(same(fetch(shared, content.size()), content));
  }
}

TEST_F(Conformance, AWaitOutlivesItsEvent) {
  const std::byte* source = pinned(pattern);
  std::byte* shared = on_device(blank);
  hr_stream producer = new_stream();
  keep_busy(producer);
  ok(table.copy(device, producer, HR_FROM_HOST, shared, source, pattern.size()));
  hr_event event = nullptr;
  ok(table.event_create(device, &event));
  ok(table.event_record(device, event, producer));
  ok(table.stream_wait(device, stream, event));
  ok(table.event_destroy(device, event));
  EXPECT_TRUE(same(fetch(shared, pattern.size()), pattern));
}

TEST_F(Conformance, EventsAndPinnedMemoryWorkAcrossDevices) {
  std::int32_t count = 0;
  ok(table.device_count(&count));
  if (count < 2) GTEST_SKIP() << "there is one device";
  const std::int32_t other = (device + 1) % count;
  hr_stream theirs = nullptr;
  void* their_memory = nullptr;
  ok(table.stream_create(other, 0, &theirs));
  ok(table.allocate(other, pattern.size(), &their_memory));
  const std::byte* source = on_device(pattern);
  std::byte* between = pinned(blank);
  std::byte* out = pinned(blank);

  keep_busy(stream);
  ok(table.copy(device, stream, HR_TO_HOST, between, source, pattern.size()));
  ok(table.stream_wait(other, theirs, record(stream)));
  ok(table.copy(other, theirs, HR_FROM_HOST, their_memory, between, pattern.size()));
  ok(table.copy(other, theirs, HR_TO_HOST, out, their_memory, pattern.size()));
  ok(table.stream_synchronize(other, theirs));
  EXPECT_TRUE(same({out, pattern.size()}, pattern));
  ok(table.deallocate(other, their_memory));
  ok(table.stream_destroy(other, theirs));
}

TEST_F(Conformance, EveryCallMayComeFromAnyThread) {
  const std::byte* source = on_device(pattern);
  const auto round_trip = [&](std::byte* out) {
    void* memory = nullptr;
    hr_event event = nullptr;
    ok(table.allocate(device, pattern.size(), &memory));
    ok(table.event_create(device, &event));
    ok(table.copy(device, stream, HR_WITHIN_DEVICE, memory, source, pattern.size()));
    ok(table.copy(device, stream, HR_TO_HOST, out, memory, pattern.size()));
    ok(table.event_record(device, event, stream));
    ok(table.event_synchronize(device, event));
    EXPECT_TRUE(same({out, pattern.size()}, pattern));
    ok(table.event_destroy(device, event));
    ok(table.deallocate(device, memory));
  };
  std::array<std::jthread, 4> threads;
  for (std::jthread& thread : threads) thread = std::jthread(round_trip, pinned(blank));
}

TEST_F(Conformance, AnEventIsNeverReadyEarly) {
  if (table.event_query == nullptr) GTEST_SKIP() << "no event_query";
  const std::byte* source = on_device(pattern);
  std::byte* out = pinned(blank);
  keep_busy(stream);
  ok(table.copy(device, stream, HR_TO_HOST, out, source, pattern.size()));
  hr_event event = record(stream);
  hr_status status = HR_NOT_READY;
  for (; status == HR_NOT_READY; std::this_thread::yield()) {
    status = table.event_query(device, event);
  }
  if (status == HR_UNAVAILABLE) GTEST_SKIP() << table.last_error();
  EXPECT_EQ(status, HR_OK);
  EXPECT_TRUE(same({out, pattern.size()}, pattern));
}

TEST_F(Conformance, BatchesOfAnyLayoutMatchTheReferenceAndAreReadAtTheCall) {
  if (table.copy_boxes == nullptr) GTEST_SKIP() << "no copy_boxes";
  Random random(1);
  for (const hr_direction direction : {HR_WITHIN_DEVICE, HR_TO_HOST, HR_FROM_HOST}) {
    for (const std::size_t count : {1U, 1U, 2U, 7U, 40U, 600U}) {
      SCOPED_TRACE(testing::Message() << "direction " << direction << ", " << count << " boxes");
      const Batch batch(random, count);
      const Bytes source = noise(batch.src_bytes(), 1);
      Bytes expected = noise(batch.dst_bytes(), 2);
      const std::byte* src = direction == HR_FROM_HOST ? pinned(source) : on_device(source);
      std::byte* dst = direction == HR_TO_HOST ? pinned(expected) : on_device(expected);
      copy_naively(batch.over(expected.data(), source.data()));

      std::vector<hr_box> boxes = batch.over(dst, src);
      ok(table.copy_boxes(device, stream, direction, boxes.data(), boxes.size()));
      std::ranges::fill(boxes, hr_box{});
      ok(table.stream_synchronize(device, stream));
      const std::span<const std::byte> on_host(dst, expected.size());
      EXPECT_TRUE(same(direction == HR_TO_HOST ? on_host : fetch(dst, expected.size()), expected));
    }
  }
}

TEST_F(Conformance, FingerprintsMatchTheReferenceInStreamOrderAndAreReadAtTheCall) {
  if (table.fingerprint == nullptr) GTEST_SKIP() << "no fingerprint";
  const Bytes content = noise(1 << 20, 3);
  const std::byte* source = pinned(content);
  Random random(2);
  for (const std::size_t count : {1U, 5U, 700U}) {
    std::byte* memory = on_device(Bytes(content.size()));
    std::vector<hr_span> spans{{memory, content.size()}};
    std::vector<std::uint64_t> expected{fingerprint_naively(content)};
    while (spans.size() < count) {
      const std::size_t offset = 16 * random.below(1000);
      const std::size_t bytes = 16 * (1 + random.below(300));
      spans.push_back({memory + offset, bytes});
      expected.push_back(fingerprint_naively(std::span(content).subspan(offset, bytes)));
    }
    auto* sums = reinterpret_cast<std::uint64_t*>(pinned(noise(count * sizeof expected[0], 4)));
    ok(table.copy(device, stream, HR_FROM_HOST, memory, source, content.size()));
    ok(table.fingerprint(device, stream, spans.data(), count, sums));
    std::ranges::fill(spans, hr_span{});
    ok(table.stream_synchronize(device, stream));
    EXPECT_EQ(std::vector(sums, sums + count), expected);
  }
}

TEST_F(Conformance, HashesOfAnyAddressAndSizeMatchTheReferenceInStreamOrder) {
  if (table.hash == nullptr || table.hash(device, stream, nullptr, 0, nullptr) == HR_UNAVAILABLE)
    GTEST_SKIP() << "no hash";
  const Bytes content = noise(600'000, 3);
  std::byte* memory = on_device(Bytes(content.size()));
  std::vector<hr_span> spans{{memory, content.size()}, {memory + 3, 300'001}, {memory, 0}};
  Random random(2);
  while (spans.size() < 150) spans.push_back({memory + (4 * random.below(99)), random.below(9000)});
  auto* hashes = reinterpret_cast<hr_hash*>(pinned(noise(spans.size() * sizeof(hr_hash), 4)));
  ok(table.copy(device, stream, HR_FROM_HOST, memory, pinned(content), content.size()));
  ok(table.hash(device, stream, spans.data(), spans.size(), hashes));
  ok(table.stream_synchronize(device, stream));
  for (const auto& [data, bytes] : spans) {
    const auto offset = static_cast<std::size_t>(static_cast<const std::byte*>(data) - memory);
    EXPECT_EQ(std::pair(hashes->low, hashes->high),
              hash_naively(std::span(content).subspan(offset, bytes)));
    ++hashes;
  }
}

TEST_F(Conformance, CallsRunInStreamOrderAndMayUseTheTable) {
  if (table.call == nullptr) GTEST_SKIP() << "no call";
  const std::byte* source = on_device(pattern);
  std::byte* first = pinned(blank);
  std::byte* second = pinned(blank);
  hr_stream other = new_stream();
  std::function<void()> pass_on = [&] {
    ok(table.copy(device, other, HR_TO_HOST, second, first, pattern.size()));
    ok(table.stream_synchronize(device, other));
  };
  keep_busy(stream);
  ok(table.copy(device, stream, HR_TO_HOST, first, source, pattern.size()));
  call(stream, pass_on);
  ok(table.stream_synchronize(device, stream));
  EXPECT_TRUE(same({second, pattern.size()}, pattern));
}

TEST_F(Conformance, AHeldStreamBlocksNeitherTheCallerNorOtherStreams) {
  if (table.call == nullptr) GTEST_SKIP() << "only `call` can hold a stream";
  const std::byte* source = on_device(pattern);
  std::byte* out = pinned(blank);
  hr_stream held = new_stream();
  std::promise<void> release;
  std::function<void()> hold = [released = release.get_future().share()] { released.wait(); };
  call(held, hold);

  ok(table.copy(device, held, HR_TO_HOST, out, source, pattern.size()));
  hr_event event = record(held);
  ok(table.stream_wait(device, new_stream(), event));
  EXPECT_TRUE(same(fetch(source, pattern.size()), pattern));
  EXPECT_TRUE(same({out, blank.size()}, blank));
  EXPECT_TRUE(table.event_query == nullptr || table.event_query(device, event) == HR_NOT_READY);

  release.set_value();
  ok(table.event_synchronize(device, event));
  EXPECT_TRUE(same({out, pattern.size()}, pattern));
}

}  // namespace
}  // namespace headrace::test
