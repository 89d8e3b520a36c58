// Programs are lists of operations that declare what they read and write. The library spreads the
// operations over streams, and can capture them as one graph to replay.
#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "headrace/stream.h"
#include "headrace/task.h"
#include "headrace/tensor.h"
#include "headrace/transfer.h"

namespace headrace {

// Identifies an operation by its index in its program.
using OpIndex = std::size_t;

// Identifies something other than memory that only one operation may use at a time, such as a group
// or a random generator. Any address that is unique to it will do.
using Resource = const void*;

// Declares what an operation reads and writes, and where it runs.
struct Declaration {
  // The program and its graphs keep these tensors alive. Two views conflict if their address ranges
  // overlap.
  std::vector<Tensor> reads{};
  std::vector<Tensor> writes{};
  // These are earlier operations whose results this one receives by other means. A result may refer
  // to memory that its producer used, so the next writer of that memory follows this operation too.
  std::vector<OpIndex> after{};
  // Operations that use the same resource keep their order.
  std::vector<Resource> uses{};
  // The operation keeps its order relative to the users of these resources, but still runs if they
  // fail.
  std::vector<Resource> avoids{};

  // By default the library chooses the stream. A lower priority is more urgent.
  std::optional<Stream> stream{};
  int priority = 0;
  std::string name{};
};

struct RunOptions {
  // If this is set, the call returns only when the run has ended, and throws its failure. On the
  // host the calling thread then runs operations too, and nothing is allocated.
  bool blocking = false;
  // By default, the calling thread makes a host run itself if the last run took less time than
  // waking a thread, and there is nothing to wait for. Set this if an operation may wait for
  // something that the caller does later.
  bool never_inline = false;
  // The run starts after the work that is now on these streams. The first of them on the program's
  // device is the caller's stream, and later work on that stream waits for the run.
  std::vector<Stream> follows{};
  // The library keeps this object alive until the run has ended.
  std::shared_ptr<const void> holds{};
};

// Captures and launches a device graph. A framework supplies its own recorder, since its allocator
// must know of a capture.
class Recorder {
 public:
  Recorder() = default;
  Recorder(const Recorder&) = delete;
  Recorder& operator=(const Recorder&) = delete;
  virtual ~Recorder() = default;

  // Warms the program up by calling `run`, which blocks, as often as needed. It must undo any
  // changes beyond the declared writes.
  virtual void rehearse(const std::function<void()>& run) { run(); }
  // Calls `issue` once while `stream` is capturing. It must end the capture even if it throws.
  virtual void record(const Stream& stream, const std::function<void()>& issue) = 0;
  virtual void launch(const Stream& stream) = 0;
};

// A program as it was when it was captured. Copies of a Graph are cheap, and share their state.
class Graph {
 public:
  struct State;
  explicit Graph(std::shared_ptr<State> state) noexcept : state_(std::move(state)) {}

  // Runs the captured work again. Replays of one graph run one after another.
  Task replay(const RunOptions& options = {}) const;

 private:
  std::shared_ptr<State> state_;
};

// A list of operations. They may run concurrently, but the result is that of running them in order.
// A Program is not thread-safe.
//
// An operation that throws fails the run's task, and only the operations that depend on it are
// skipped. An operation may call the library, and those calls become part of it.
class Program {
 public:
  // On the host, this function does the work, and may be called on any thread. On a device, it
  // enqueues the work on the stream, and is called on the thread that runs the program. There, an
  // operation that declares only host memory is called once that memory is ready.
  using Work = std::function<void(const Stream&)>;

  // At most `streams` operations of one priority run at once, not counting those on streams that
  // the user names. The default is 8 on a device. On the host it is the number of cores, and at
  // least 2.
  explicit Program(Device device = {}, std::size_t streams = 0);
  Program(Program&&) noexcept;
  Program& operator=(Program&&) noexcept;
  ~Program();

  OpIndex add(Work work, Declaration declaration = {});
  // These add a copy as an operation. They check their tensors at once, and declare them for you.
  OpIndex copy(std::span<const Tensor> dst, std::span<const Tensor> src, Declaration more = {});
  OpIndex concat(std::span<const Tensor> pieces, int axis, const Tensor& out,
                 Declaration more = {});
  OpIndex split(const Tensor& whole, std::span<const Tensor> outs, int axis, Declaration more = {});

  Task run(const RunOptions& options = {});
  // Captures the program as a graph, and blocks meanwhile. On a device it first runs the program to
  // warm it up, and then restores what that run wrote.
  Graph capture(const RunOptions& options = {}, std::shared_ptr<Recorder> recorder = {});

  // Returns the stream assignment in Graphviz's language, with a box for each stream and a dashed
  // arrow for each event.
  std::string graphviz();

 private:
  struct State;
  std::unique_ptr<State> state_;
};

// Reports that the current operation uses a resource which it has not declared. This throws if
// another operation has used the resource in this run, and nothing orders the two. The message
// names the resource as `what`, and ends with `remedy`.
void note_use(Resource resource, std::string_view what, std::string_view remedy);

}  // namespace headrace
