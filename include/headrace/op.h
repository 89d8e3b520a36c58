#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <vector>

#include "headrace/backend.h"
#include "headrace/stream.h"
#include "headrace/task.h"

namespace headrace {

// The addresses [begin, end).
struct Range {
  std::uintptr_t begin = 0;
  std::uintptr_t end = 0;

  [[nodiscard]] bool empty() const noexcept { return begin == end; }
  [[nodiscard]] bool intersects(const Range& other) const noexcept {
    return begin < other.end && other.begin < end && !empty() && !other.empty();
  }
};

// One piece of work and what it touches. It runs after every earlier op, on any stream, that writes
// what it touches or reads what it writes. If it reads what a failed op was to write, or names a
// failed task in `after`, it does not run, and fails with the same cause.
struct Op {
  std::vector<Range> reads{};
  std::vector<Range> writes{};
  std::vector<Task> after{};

  // The work is one of these, or neither for a mere point in the stream.
  // Puts work on the vendor's queue without waiting for it; called on any thread. On the host it is
  // called in its turn, and given the null stream, which does work at once.
  std::function<void(hr_stream)> enqueue{};
  // Does the work, on the thread of a host stream.
  std::function<void()> run{};
  // `enqueue` may wait for its stream after all, as any may on a device whose copies block. It is
  // then called on a thread of ours, unless the stream is borrowed and the caller has to wait.
  bool blocks = false;

  // For work on a device that can end without having succeeded. Called on one of our threads once
  // the device has passed it, and may block. What follows may have run by then, but still fails.
  // The `enqueue` of such an op may wait for other ranks, so it never runs on another task's
  // thread.
  std::function<void()> verify{};

  // Kept alive until the work has ended, then dropped on one of our threads.
  std::shared_ptr<const void> holds{};

  // What timelines and the race check call it. It must outlive the op; one with none is
  // left out of timelines.
  const char* name = nullptr;
  std::size_t bytes = 0;  // that it moves, if a timeline should say
};

// Queues `op`. Blocks only on a borrowed stream, and there only for work that is still on the host.
// Inside an operation of a program, the op is part of that operation.
Task submit(const Stream& stream, Op op);

// The tasks that an op with these reads and writes would have to follow.
std::vector<Task> conflicts(std::vector<Range> reads, std::vector<Range> writes);

// Blocks until every task of this process has ended.
void drain();

}  // namespace headrace
