// Copies of distributed tensors to any device, mesh or sharding.
#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "headrace/group.h"
#include "headrace/mesh.h"
#include "headrace/task.h"
#include "headrace/tensor.h"
#include "headrace/transfer.h"

namespace headrace {

class Resharder;

// The result of a copy, and the task that fills it.
template <typename Value>
struct Copied {
  Value value;
  Task task;
};

// One rank's view of a distributed tensor.
struct DistTensor {
  // This is the rank's piece, with any strides. Outside the mesh it is empty, and gives only the
  // dtype and the device.
  Tensor local;
  Dims shape;
  Sharding sharding;
  // The name appears in error messages. Ranks must agree on it, which catches tensors that they
  // list in different orders.
  std::string name{};

  // Copies the piece to `device` and keeps the sharding, so no other rank takes part. A copy from a
  // device to the host goes into pinned memory.
  [[nodiscard]] Copied<DistTensor> copy_to(Device device, const Order& order = {}) const;
  // Reshards the tensor. By default the result is on the same device as the source.
  [[nodiscard]] Copied<DistTensor> copy_to(const Resharder& resharder, const Sharding& to,
                                           std::optional<Device> device = {},
                                           const CallOptions& options = {}) const;
};

struct ReshardOptions {
  // This is the most that a rank sends or receives in one round, and scratch memory is a few times
  // as much. Zero chooses a size that suits the transport. It must be the same on all ranks.
  std::size_t round_bytes = 0;
};

// Moves distributed tensors between ranks, using groups of its own. Copies of a Resharder are
// cheap, and share their state.
//
// Every rank of the source or destination mesh must make each call, in the same order. Other ranks
// need not. The first call among a set of ranks blocks until all of them have made it.
//
// If the ranks' calls differ, or a piece does not fit its sharding, every rank gets a RankError
// that names the rank at fault, and may go on. On a device, a call waits for that check only the
// first time that it sees those tensors. A mismatch that is found later, like any other failure,
// makes all further copies among those ranks fail.
class Resharder {
 public:
  // Forms its groups as subgroups of `group`. Meshes use the ranks of the job, not those of the
  // group.
  explicit Resharder(const Group& group, ReshardOptions options = {});
  // Use this constructor in a job that has no group of all its ranks. Each rank in `ranks` calls
  // `form`, which must return their group.
  using Form = std::function<Group(const std::vector<int>& ranks)>;
  Resharder(int rank, Form form, ReshardOptions options = {});

  [[nodiscard]] int rank() const noexcept;

  // Copies each source to its destination, which must have the same shape and dtype. Wait for the
  // task before you write to a source.
  Task copy(std::span<const DistTensor> dst, std::span<const DistTensor> src,
            const CallOptions& options = {}) const;
  // Copies the tensors into new memory, with one sharding in `to` for each tensor.
  [[nodiscard]] Copied<std::vector<DistTensor>> copy_to(std::span<const DistTensor> tensors,
                                                        std::span<const Sharding> to,
                                                        std::optional<Device> device = {},
                                                        const CallOptions& options = {}) const;

  // Waits for the calls in flight, as Group::close does, and leaves the groups.
  void close() const;

 private:
  struct State;
  std::shared_ptr<State> state_;
};

// Describes what `rank` would do to reshard such a tensor in a call of its own. It needs no group.
std::string describe_plan(DType dtype, const Dims& shape, const Sharding& from, const Sharding& to,
                          int rank);

}  // namespace headrace
