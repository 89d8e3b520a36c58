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
  // How long a call waits for another rank.
  std::chrono::nanoseconds timeout = std::chrono::minutes(10);
  // What errors call each rank, if this group is part of a larger job.
  std::vector<int> job_ranks{};
  // Called now and then on a thread of the program's that is waiting, which it may stop by
  // throwing.
  std::function<void()> interrupt{};
};

struct CallOptions {
  // Returns only when the call is done, and throws its failure. On the host it then runs inline.
  bool blocking = false;
  // By default it runs on the group's own stream.
  Order order{};
  std::optional<std::chrono::nanoseconds> timeout{};
};

// One tensor, or several that go as one batch.
class Tensors : public std::span<const Tensor> {
 public:
  Tensors() = default;
  Tensors(const Tensor& tensor) : span(&tensor, 1) {}
  Tensors(const std::vector<Tensor>& tensors) : span(tensors) {}
  Tensors(std::span<const Tensor> tensors) : span(tensors) {}
};

// One send or receive of a batch.
struct Message {
  Tensor tensor;
  int peer = 0;
  int tag = 0;
};

// Ranks that call collectives together, all in the same order. A cheap shared handle.
//
// Tensors may have any strides, and stay alive until their task ends. A call that is refused for
// its arguments has not been made. Ranks that make different calls all get a RankError that shows
// what each did, and on the host may go on; any other failure ends the group, and every later call
// repeats it.
class Group {
 public:
  // Blocks until all ranks have come. They use shared memory if all can reach it, and otherwise the
  // rendezvous's network engine.
  Group(std::shared_ptr<Rendezvous> rendezvous, int rank, int size, GroupOptions options = {});

  // A group of these ranks, numbered in this order. Only they need call it; the others get nothing.
  [[nodiscard]] std::optional<Group> subgroup(std::span<const int> ranks) const;

  [[nodiscard]] int rank() const noexcept;
  [[nodiscard]] int size() const noexcept;
  // What carries host tensors, such as "shared memory".
  [[nodiscard]] std::string_view engine() const noexcept;

  // These three work in place, and a batch may mix dtypes.
  Task all_reduce(Tensors tensors, Reduction reduction = Reduction::sum,
                  const CallOptions& options = {}) const;
  Task reduce(Tensors tensors, int root, Reduction reduction = Reduction::sum,
              const CallOptions& options = {}) const;
  Task broadcast(Tensors tensors, int root, const CallOptions& options = {}) const;

  // In the rest, the side that has something for each rank lists it rank by rank: a tensor for each
  // on the other side. Or it has one row-major whole for each, with the ranks' parts end to end.
  Task all_gather(Tensors outs, Tensors ins, const CallOptions& options = {}) const;
  Task reduce_scatter(Tensors outs, Tensors ins, Reduction reduction = Reduction::sum,
                      const CallOptions& options = {}) const;
  // Only the root lists something for each rank.
  Task gather(Tensors outs, const Tensor& in, int root, const CallOptions& options = {}) const;
  Task scatter(const Tensor& out, Tensors ins, int root, const CallOptions& options = {}) const;
  // Each side is a tensor for each rank, of any size, or one whole to be cut evenly.
  Task all_to_all(Tensors outs, Tensors ins, const CallOptions& options = {}) const;

  // These need only the two ranks, and are not ordered with collectives, or across tags. A send may
  // end before it is received.
  Task send(const Tensor& tensor, int to, int tag = 0, const CallOptions& options = {}) const;
  // `from` may be `any_rank` on the host; `sender` is set by the time that the task ends.
  Task receive(const Tensor& tensor, int from, int tag = 0, const CallOptions& options = {},
               std::shared_ptr<int> sender = {}) const;
  // Sends and receives that progress together, in whatever order each rank lists them. Their other
  // ends need not be in a batch. Its task ends after those of earlier batches.
  Task batch_send_receive(std::span<const Message> sends, std::span<const Message> receives,
                          const CallOptions& options = {}) const;

  // Blocks until, on every rank, the group's collectives and the streams in `options` have drained.
  void barrier(const CallOptions& options = {}) const;

  // What an operation of a program lists in `uses` if it calls this group.
  [[nodiscard]] const void* resource() const noexcept { return state_.get(); }

  // The ranks for which a call was last seen to be waiting, where the engine can tell.
  [[nodiscard]] std::vector<int> awaited() const;

  // Blocks for the calls in flight, none of which waits more than `grace` for another rank from now
  // on, and leaves the group. Dropping the last handle leaves it once those calls have ended.
  void close(std::chrono::nanoseconds grace = std::chrono::seconds(5)) const;

  struct State;
  [[nodiscard]] State& state() const noexcept { return *state_; }

 private:
  explicit Group(std::shared_ptr<State> state) noexcept : state_(std::move(state)) {}

  std::shared_ptr<State> state_;
};

// For Checkpointer::join. The group is used only within the checkpointer's calls, which all its
// ranks make; saves go on in the background on a group of their own.
std::unique_ptr<Peers> peers_in(Group group);

}  // namespace headrace
