// This file declares Group, which runs collectives and point-to-point messages among ranks.
#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "headrace/engine.h"
#include "headrace/peers.h"
#include "headrace/reduction.h"
#include "headrace/rendezvous.h"
#include "headrace/task.h"
#include "headrace/tensor.h"
#include "headrace/transfer.h"

namespace headrace {

struct GroupOptions {
  // This is how long a call waits for another rank.
  std::chrono::nanoseconds timeout = std::chrono::minutes(10);
  // If the group is part of a larger job, these are its ranks' numbers in that job. Errors use
  // them.
  std::vector<int> job_ranks{};
  // This is called periodically on a thread of the program that is waiting for the group. It may
  // throw to end the wait.
  std::function<void()> interrupt{};
};

struct CallOptions {
  // If this is true, the call returns when it is done, and throws if it fails. On the host it then
  // runs on the calling thread.
  bool blocking = false;
  // This says which stream the call runs on and which it follows. By default it runs on the group's
  // own stream.
  Order order{};
  std::optional<std::chrono::nanoseconds> timeout{};
};

// Refers to one tensor, or to several that one call handles together.
class Tensors : public std::span<const Tensor> {
 public:
  Tensors() = default;
  Tensors(const Tensor& tensor) : span(&tensor, 1) {}
  Tensors(const std::vector<Tensor>& tensors) : span(tensors) {}
  Tensors(std::span<const Tensor> tensors) : span(tensors) {}
};

// Describes one send or receive of Group::batch_send_receive.
struct Message {
  Tensor tensor;
  int peer = 0;
  int tag = 0;
};

// A group is a set of ranks that all call the same collectives in the same order. This class is a
// shared handle, and is cheap to copy.
//
// Tensors may have any strides, and are kept alive until their task ends. A call that is refused
// for its arguments has no effect. If ranks make different calls, all get a RankError that shows
// each rank's call, and after calls on the host the group remains usable. Any other failure ends
// the group, and every later call throws it again.
class Group {
 public:
  // Blocks until all ranks have joined. The group uses shared memory if every rank can map it, and
  // otherwise the network engine of the rendezvous.
  Group(std::shared_ptr<Rendezvous> rendezvous, int rank, int size, GroupOptions options = {});

  // Returns a group of these ranks, numbered in this order. Only the listed ranks need to call it,
  // and any other rank gets nothing.
  [[nodiscard]] std::optional<Group> subgroup(std::span<const int> ranks) const;

  [[nodiscard]] int rank() const noexcept;
  [[nodiscard]] int size() const noexcept;
  // Returns the name of the engine for host tensors, such as "shared memory".
  [[nodiscard]] std::string_view engine() const noexcept;

  // These three collectives work in place, and their tensors may have different dtypes.
  Task all_reduce(Tensors tensors, Reduction reduction = Reduction::sum,
                  const CallOptions& options = {}) const;
  Task reduce(Tensors tensors, int root, Reduction reduction = Reduction::sum,
              const CallOptions& options = {}) const;
  Task broadcast(Tensors tensors, int root, const CallOptions& options = {}) const;

  // In these two, one side has a part for every rank: `outs` of all_gather, and `ins` of
  // reduce_scatter. That side lists its tensors rank by rank, with one for each tensor of the other
  // side. Alternatively, it has one row-major tensor for each tensor of the other side, which holds
  // the parts of all ranks end to end.
  Task all_gather(Tensors outs, Tensors ins, const CallOptions& options = {}) const;
  Task reduce_scatter(Tensors outs, Tensors ins, Reduction reduction = Reduction::sum,
                      const CallOptions& options = {}) const;
  // In these two, only the root passes tensors for all ranks, and the other ranks pass an empty
  // list.
  Task gather(Tensors outs, const Tensor& in, int root, const CallOptions& options = {}) const;
  Task scatter(const Tensor& out, Tensors ins, int root, const CallOptions& options = {}) const;
  // Each side is either one tensor of any size for each rank, or a single tensor that is cut
  // evenly.
  Task all_to_all(Tensors outs, Tensors ins, const CallOptions& options = {}) const;

  // Sends and receives involve only the two ranks. They are not ordered with collectives, or with
  // messages of other tags. A send may end before it is received.
  Task send(const Tensor& tensor, int to, int tag = 0, const CallOptions& options = {}) const;
  // On the host, `from` may be `any_rank`. `sender` holds the sending rank once the task has ended.
  Task receive(const Tensor& tensor, int from, int tag = 0, const CallOptions& options = {},
               std::shared_ptr<int> sender = {}) const;
  // Starts sends and receives that progress together, in whatever order each rank lists them. The
  // matching calls on other ranks need not be batched. The task ends after those of earlier
  // batches.
  Task batch_send_receive(std::span<const Message> sends, std::span<const Message> receives,
                          const CallOptions& options = {}) const;

  // Blocks until every rank has finished the group's collectives and the work on the streams in
  // `options`.
  void barrier(const CallOptions& options = {}) const;

  // Returns the value that an operation of a Program must list in `uses` if it calls this group.
  [[nodiscard]] const void* resource() const noexcept { return state_.get(); }

  // Returns the ranks that a call was last seen waiting for, if the engine knows them.
  [[nodiscard]] std::vector<int> awaited() const;

  // Waits for the calls in flight, and leaves the group. From now on, no call waits longer than
  // `grace` for another rank. Dropping the last handle also leaves the group, once its calls have
  // ended.
  void close(std::chrono::nanoseconds grace = std::chrono::seconds(5)) const;

  struct State;
  [[nodiscard]] State& state() const noexcept { return *state_; }

 private:
  explicit Group(std::shared_ptr<State> state) noexcept : state_(std::move(state)) {}

  std::shared_ptr<State> state_;
};

// Adapts a group for Checkpointer::join. The checkpointer uses `group` only within its own calls,
// which every rank makes. Background saves use a separate group of the same ranks.
std::unique_ptr<Peers> peers_in(Group group);

}  // namespace headrace
