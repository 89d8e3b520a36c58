// This file is the interface between a Group and an engine, which moves the group's bytes through
// shared memory, NCCL, MPI or Gloo.
//
// An engine only moves and reduces data. The group checks arguments, orders calls, packs strided
// tensors, applies timeouts, identifies failed ranks, and supplies the reductions that an engine
// lacks.
#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <exception>
#include <span>
#include <string>
#include <string_view>

#include "headrace/backend.h"
#include "headrace/dtype.h"
#include "headrace/reduction.h"

namespace headrace {

enum class Operation : std::uint8_t {
  // Reduces in place on every rank.
  all_reduce,
  // Reduces in place on the root. On other ranks `out` is empty, and `in` is not changed.
  reduce,
  // `in` has an equal part for each rank, and `out` may be this rank's part of it.
  reduce_scatter,
  // The root has only `in`, and the other ranks have only `out`.
  broadcast,
  // `out` has an equal part for each rank, and `in` may be this rank's part of it.
  all_gather,
  // An engine treats these three alike. Both sides are cut into shares, one for each rank, and a
  // share may be empty.
  all_to_all,
  gather,
  scatter,
  // A host engine may get these from several threads at once, and during a collective. Messages
  // with the same sender, receiver and tag must arrive in order. Both ends give the same size.
  send,
  receive,
  // Only an engine that checks call signatures gets this.
  barrier,
};

inline constexpr int any_rank = -1;

// Describes one contiguous buffer of a call.
struct Piece {
  std::byte* data = nullptr;
  std::size_t bytes = 0;
  std::size_t offset = 0;  // This is the position of the first byte within the Side.
};

// Describes the input or the output of a call, as the concatenation of its pieces. The two sides of
// a call overlap only where Operation allows it.
struct Side {
  std::span<const Piece> pieces{};  // There is at most one, unless the engine takes pieces.
  std::size_t bytes = 0;
  std::span<const std::size_t> shares{};  // These are the bytes for or from each rank.

  [[nodiscard]] std::byte* data() const noexcept {
    return pieces.empty() ? nullptr : pieces.front().data;
  }
};

// Summarizes one rank's call, so that ranks can check that their calls match. They match if all
// digests are equal and the balances add up to zero. A hash of each share is added to its sender's
// balance, and subtracted from its receiver's.
struct CallSignature {
  std::uint64_t digest = 0;
  std::uint64_t balance = 0;
};

// Gives an engine access to the group during one call: its timeout, its failures and a description.
class CallContext {
 public:
  // Throws if the wait has to end, because of a timeout, an interrupt or a failure of the group. A
  // waiting engine must call this at least every 50 ms, and let the exception propagate. `absent`
  // lists the ranks that the engine is waiting for, if it knows them.
  virtual void keep_waiting(std::chrono::nanoseconds waited, std::span<const int> absent = {}) = 0;
  [[nodiscard]] virtual std::chrono::nanoseconds timeout() const = 0;
  // Returns a description of the call, for use in an error.
  [[nodiscard]] virtual std::string describe() const = 0;

 protected:
  ~CallContext() = default;
};

// Describes one operation for an engine to run.
struct Call {
  Operation operation = Operation::barrier;
  DType dtype = DType::u8;
  Reduction reduction = Reduction::sum;
  // This is the root or the other end. `receive` replaces `any_rank` with the sender.
  int peer = 0;
  int tag = 0;
  Side in{};
  Side out{};
  CallSignature signature{};
  CallContext* context = nullptr;
  hr_stream stream = nullptr;  // It is set only for a call on a device.
};

// Moves data among a fixed set of ranks, numbered from 0. An engine gets one collective at a time,
// from any thread, in the same order on every rank. An engine that does not check call signatures
// gets an empty call only if that call has shares.
class Engine {
 public:
  struct Traits {
    std::string_view name;
    // If this is true, a side may have many pieces, `all_reduce` need not be in place, and an
    // element's result does not depend on its position in the side.
    bool takes_pieces = false;
    bool can_be_captured = true;  // This matters only on a device that has graphs.
  };

  Engine() = default;
  Engine(const Engine&) = delete;
  Engine& operator=(const Engine&) = delete;
  // The destructor must not wait for other ranks.
  virtual ~Engine() = default;

  [[nodiscard]] virtual Traits traits() const noexcept = 0;
  // Returns whether the engine can do this reduction exactly as Reduction specifies it.
  [[nodiscard]] virtual bool reduces(DType dtype, Reduction reduction) const noexcept = 0;

  // Runs one call. On the host, it blocks until the call is done. On a device, it enqueues the call
  // on `call.stream`, and waits only to make new connections. If it throws, the call's memory is
  // never freed, because the engine may still be using it.
  virtual void run(Call& call) = 0;

  // Throws if a failure has occurred outside any call. It may be called from any thread, and must
  // not block.
  virtual void check() {}
  // Ends queued work after the group has failed, and tells the other ranks if it can. It is called
  // at most once, from any thread, and possibly during `run`. No call starts afterwards.
  virtual void abort(const std::exception_ptr& /*cause*/) noexcept {}
};

}  // namespace headrace
