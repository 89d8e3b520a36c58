// Ops, the unit of scheduling. An op declares the memory that it reads and writes, and the
// scheduler derives the order of ops from those declarations.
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

// Represents the addresses [begin, end).
struct Range {
  std::uintptr_t begin = 0;
  std::uintptr_t end = 0;

  [[nodiscard]] bool empty() const noexcept { return begin == end; }
  [[nodiscard]] bool intersects(const Range& other) const noexcept {
    return begin < other.end && other.begin < end && !empty() && !other.empty();
  }
};

// Describes one piece of work and the memory that it accesses. An op runs after every earlier op,
// on any stream, that writes memory it accesses or reads memory it writes. If it reads the output
// of a failed op, or lists a failed task in `after`, it does not run, and fails with the same
// cause.
struct Op {
  std::vector<Range> reads{};
  std::vector<Range> writes{};
  std::vector<Task> after{};

  // Set either `enqueue` or `run`. An op with neither only marks a point in the stream. `enqueue`
  // puts work on the vendor's queue without waiting for it, and may be called on any thread. On the
  // host it is called in stream order with the null stream, which does work at once.
  std::function<void(hr_stream)> enqueue{};
  // `run` does the work itself, on the thread of a host stream.
  std::function<void()> run{};
  // Set this if `enqueue` may wait for its stream, which is assumed on a device whose copies block.
  // `enqueue` is then called on one of the library's threads, unless the stream is borrowed, in
  // which case the caller has to wait.
  bool blocks = false;

  // Checks device work that can finish without having succeeded, and throws if it failed. It is
  // called on one of the library's threads once the device has finished the op, and may block.
  // Dependent ops may have run by then, but they still fail. The `enqueue` of such an op may wait
  // for other ranks, so it never runs on another task's thread.
  std::function<void()> verify{};

  // This is kept alive until the work has ended, and then dropped on one of the library's threads.
  std::shared_ptr<const void> holds{};

  // This names the op in traces and race reports, and must outlive the op. An op with no name is
  // left out of traces.
  const char* name = nullptr;
  std::size_t bytes = 0;  // This is the number of bytes moved, for traces.
};

// Queues `op` on `stream`. The call blocks only on a borrowed stream, and there only for
// dependencies that are still on the host. Inside an operation of a program, the op becomes part of
// that operation.
Task submit(const Stream& stream, Op op);

// Returns the tasks that an op with these reads and writes would have to wait for.
std::vector<Task> conflicts(std::vector<Range> reads, std::vector<Range> writes);

// Blocks until every task of this process has ended.
void drain();

}  // namespace headrace
