// When copies run, and how long their memory lives.
#include <array>
#include <thread>

#include "headrace/transfer.h"
#include "runtime/task_state.h"
#include "support/layouts.h"

namespace headrace::test {
namespace {

class Ordering : public testing::Test {
 protected:
  [[nodiscard]] Tensor filled(Place place) const {
    Tensor tensor = allocate(place, pattern.size());
    fill(tensor, pattern);
    return tensor;
  }

  [[nodiscard]] Tensor zeroed(Place place) const {
    Tensor tensor = allocate(place, pattern.size());
    fill(tensor, Bytes(pattern.size()));
    return tensor;
  }

  // A copy that declares nothing, as a framework's own work does.
  [[nodiscard]] Op undeclared(hr_direction direction, const Tensor& dst, const Tensor& src) const {
    return {.enqueue = [on = device, direction, dst, src](hr_stream handle) {
      on.check(on.backend().copy(on.index(), handle, direction, dst.data, src.data, src.bytes()));
    }};
  }

  const Device device = test_device();
  const Stream stream{device};
  const Bytes pattern = noise(100'000, 1);
};

TEST_F(Ordering, OffloadGivesPinnedRowMajorMemory) {
  Random random(5);
  Modelled src(Layout::random(random, DType::bf16, {5, 7, 3}), Place::device, 1);
  const auto [tensor, task] = offload(src.view());
  task.wait();
  const Tensor expected = empty(DType::bf16, {5, 7, 3});
  assign(expected, src.model());
  EXPECT_TRUE(tensor.device.is_host() && tensor.is_row_major());
  EXPECT_TRUE(same(contents(tensor), contents(expected)));
  std::int32_t pinned = 0;
  device.check(device.backend().is_pinned(device.index(), tensor.data, tensor.bytes(), &pinned));
  EXPECT_NE(pinned, 0);
}

TEST_F(Ordering, ReloadStraightAfterOffloadFollowsIt) {
  for (const Place place : {Place::pinned, Place::pageable}) {
    const Tensor source = filled(Place::device);
    const Tensor host = zeroed(place);
    Gate gate(stream);
    copy(host, source, {.stream = stream});
    const Moved back = reload(host, device);
    EXPECT_TRUE(is_held(back.task));
    gate.open();
    back.task.wait();
    EXPECT_TRUE(same(contents(back.tensor), pattern));
  }
}

TEST_F(Ordering, AShortCopyPassesALongOne) {
  if (device.is_host()) GTEST_SKIP() << "nothing crosses on the host";
  for (const Place place : {Place::pinned, Place::pageable}) {
    const Tensor large = allocate(Place::device, 17 << 20);
    const Tensor far = allocate(place, 17 << 20);
    const Tensor loss = filled(Place::device);
    const Tensor near = zeroed(place);
    Gate gate(stream);
    const Task slow = copy(far, large, {.follows = {stream}});
    EXPECT_TRUE(copy(near, loss).wait_for(std::chrono::minutes(1)));
    EXPECT_FALSE(slow.done());
    gate.open();
    slow.wait();
    EXPECT_TRUE(same(contents(near), pattern));
  }
}

TEST_F(Ordering, AWriteFollowsAnEarlierReadOfTheSameMemory) {
  for (const Place place : {Place::pinned, Place::pageable}) {
    const Tensor memory = filled(Place::device);
    const Tensor out = zeroed(place);
    const Tensor zeros = zeroed(place);
    Gate gate(stream);
    const Task reading = copy(out, memory, {.stream = stream});
    const Task writing = copy(memory, zeros);
    EXPECT_TRUE(is_held(writing));
    gate.open();
    reading.wait();
    writing.wait();
    EXPECT_TRUE(same(contents(out), pattern));
  }
}

TEST_F(Ordering, ACopyFollowsTheWorkOnTheCallersStream) {
  for (const Place place : {Place::pinned, Place::pageable, Place::device}) {
    const Tensor input = filled(Place::pinned);
    const Tensor produced = zeroed(Place::device);
    const Tensor out = zeroed(place);
    Gate gate(stream);
    submit(stream, undeclared(HR_FROM_HOST, produced, input));
    const Task task = copy(out, produced, {.follows = {stream}});
    EXPECT_TRUE(is_held(task));
    EXPECT_FALSE(task.done());
    gate.open();
    task.wait();
    EXPECT_TRUE(same(contents(out), pattern));
  }
}

TEST_F(Ordering, APinnedSourceBesideAPageableOneStillFollowsTheDevice) {
  for (const Order& order : {Order{.follows = {stream}}, Order{.stream = stream}}) {
    const Tensor input = filled(Place::device);
    const std::array src{zeroed(Place::pinned), filled(Place::pageable)};
    const std::array dst{zeroed(Place::device), zeroed(Place::device)};
    Gate gate(stream);
    submit(stream, undeclared(HR_TO_HOST, src[0], input));
    const Task task = headrace::copy(dst, src, order);
    EXPECT_TRUE(is_held(task));
    gate.open();
    task.wait();
    for (const Tensor& each : dst) EXPECT_TRUE(same(contents(each), pattern));
  }
}

TEST_F(Ordering, AnUploadFollowsTheHostStreamThatProducesItsSource) {
  for (const Place place : {Place::pinned, Place::pageable}) {
    const Tensor source = zeroed(place);
    const Stream producer;
    Gate gate(producer);
    submit(producer, {.run = [&] { fill(source, pattern); }});
    const Moved up = reload(source, device, {.follows = {producer}});
    EXPECT_TRUE(is_held(up.task));
    gate.open();
    up.task.wait();
    EXPECT_TRUE(same(contents(up.tensor), pattern));
  }
}

TEST_F(Ordering, ABorrowedStreamHasTheCopyOnItsQueueWhenTheCallReturns) {
  if (device.is_host()) GTEST_SKIP() << "the host has no streams to borrow";
  const Stream borrowed = Stream::borrow(device, stream.handle());
  for (const Place place : {Place::pinned, Place::pageable}) {
    const Tensor out = zeroed(Place::pinned);
    const Moved up = reload(filled(place), device, {.stream = borrowed});
    undeclared(HR_TO_HOST, out, up.tensor).enqueue(stream.handle());
    device.check(device.backend().stream_synchronize(device.index(), stream.handle()));
    EXPECT_TRUE(same(contents(out), pattern));
  }
  drain();  // before the borrowed stream goes
}

TEST_F(Ordering, ABriefCopyTakesTheFrameworksStreamUnlessThatWouldHoldItUp) {
  if (device.is_host() || device.copy_blocks() || device.backend().copy_boxes == nullptr) {
    GTEST_SKIP() << "the device makes no brief copies";
  }
  const Stream borrowed = Stream::borrow(device, stream.handle());
  const Tensor source = filled(Place::pinned).slice(0, 0, 1000);
  const Tensor target = zeroed(Place::device).slice(0, 0, 1000);
  const Tensor far = allocate(Place::pinned, 2 << 20);
  const Tensor large = allocate(Place::device, 2 << 20);
  const auto takes_it = [&] {
    return copy(target, source, {.follows = {borrowed}}).state()->is_brief;
  };
  drain();
  EXPECT_TRUE(takes_it() && takes_it());
  drain();
  EXPECT_TRUE(same(contents(target), contents(source)));

  // The first of these conflicts with the brief copy, and the second occupies the copy engine.
  const Stream other(device);
  for (const auto& [dst, src] : {std::pair(target, source), std::pair(large, far)}) {
    Gate gate(other);
    copy(dst, src, {.stream = other});
    EXPECT_FALSE(takes_it());
    gate.open();
    drain();
  }
}

TEST_F(Ordering, BothEndsLiveUntilTheCopyEndsAndNoLonger) {
  for (const Place place : {Place::pinned, Place::pageable, Place::device}) {
    for (const bool outward : {true, false}) {
      Tensor src = filled(outward ? Place::device : place);
      Tensor dst = zeroed(outward ? place : Place::device);
      const std::array<std::weak_ptr<const void>, 2> ends{src.owner, dst.owner};
      Gate gate(stream);
      copy(dst, src, {.follows = {stream}});
      src = dst = {};
      EXPECT_FALSE(ends[0].expired() || ends[1].expired());
      gate.open();
      drain();
      EXPECT_TRUE(ends[0].expired() && ends[1].expired());
    }
  }
}

TEST_F(Ordering, ThreadsMayCopyAtOnce) {
  const auto round_trips = [this](std::uint64_t seed) {
    for (const Place place : {Place::pinned, Place::pageable, Place::pinned, Place::pageable}) {
      const Bytes content = noise(pattern.size(), seed++);
      const Tensor first = allocate(place, content.size());
      const Tensor last = allocate(place, content.size());
      fill(first, content);
      copy(last, reload(first, device).tensor).wait();
      EXPECT_TRUE(same(contents(last), content));
    }
  };
  std::array<std::jthread, 4> threads;
  for (std::size_t i = 0; i < threads.size(); ++i) threads[i] = std::jthread(round_trips, 10 * i);
}

TEST_F(Ordering, AnExhaustedPinnedBudgetIsAClearErrorUntilMemoryIsDropped) {
  const Tensor source = allocate(Place::device, 1 << 20);
  drain();
  set_pinned_budget(1 << 20);
  Moved first = offload(source);
  EXPECT_TRUE(throws(Kind::memory, "budget of 1048576 bytes", [&] { offload(source); }));
  // Memory whose copy has been waited for is free at once, however the wait saw the end.
  for (int round = 0; round < 100 && !HasFailure(); ++round) {
    first.task.wait();
    first = {};
    EXPECT_NO_THROW(first = offload(source));
  }
  first.task.wait();
  set_pinned_budget(std::size_t{1} << 40);
}

}  // namespace
}  // namespace headrace::test
