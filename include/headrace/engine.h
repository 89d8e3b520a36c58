// The whole contract between a group and what carries its bytes: shared memory, NCCL, MPI or Gloo.
//
// An engine is mechanism only. Checking arguments, ordering, strides, timeouts, finding out who is
// to blame, and the reductions that it lacks are all the group's.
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
  all_reduce,      // in place
  reduce,          // in place on the root; elsewhere `out` is empty, and `in` stays as it is
  reduce_scatter,  // `in` has an equal part for each rank, and `out` may be this rank's part of it
  broadcast,       // the root has only `in`, and the others only `out`
  all_gather,      // `out` has an equal part for each rank, and `in` may be this rank's part of it
  // These three differ only in name: both sides are cut into shares, some of which may be empty.
  all_to_all,
  gather,
  scatter,
  // A host engine gets these from any number of threads at once, beside a collective. Messages with
  // one sender, receiver and tag arrive in order, and both ends give the same size.
  send,
  receive,
  barrier,  // only for an engine that checks claims
};

inline constexpr int any_rank = -1;

struct Piece {
  std::byte* data = nullptr;
  std::size_t bytes = 0;
  std::size_t offset = 0;  // of its first byte in its side
};

// What a call reads, or what it writes: its pieces, end to end. Apart from what Operation allows,
// the two sides do not overlap.
struct Side {
  std::span<const Piece> pieces{};  // at most one, unless the engine takes pieces
  std::size_t bytes = 0;
  std::span<const std::size_t> shares{};  // the bytes for, or from, each rank in turn

  [[nodiscard]] std::byte* data() const noexcept {
    return pieces.empty() ? nullptr : pieces.front().data;
  }
};

// What a rank says that it is doing. Ranks agree if their digests are equal, and their balances add
// up to zero: each share counts once for its sender, and once against its receiver.
struct CallSignature {
  std::uint64_t digest = 0;
  std::uint64_t balance = 0;
};

// The group, as an engine sees it during one call.
class CallContext {
 public:
  // An engine that is waiting asks this at least every 50 ms, and passes on what it throws: the
  // time is up, the program was interrupted, or the group has failed. It names the ranks that it is
  // waiting for, if it can tell.
  virtual void keep_waiting(std::chrono::nanoseconds waited, std::span<const int> absent = {}) = 0;
  [[nodiscard]] virtual std::chrono::nanoseconds timeout() const = 0;
  // The call in words, for an error.
  [[nodiscard]] virtual std::string describe() const = 0;

 protected:
  ~CallContext() = default;
};

struct Call {
  Operation operation = Operation::barrier;
  DType dtype = DType::u8;
  Reduction reduction = Reduction::sum;
  int peer = 0;  // the root, or the other end; `receive` replaces `any_rank` with the sender
  int tag = 0;
  Side in{};
  Side out{};
  CallSignature signature{};
  CallContext* context = nullptr;
  hr_stream stream = nullptr;  // on a device
};

// Joins a fixed set of ranks, which it numbers from 0. It gets one collective at a time, in the
// same order on every rank, from any thread. Unless it checks claims, only a call with shares is
// ever empty.
class Engine {
 public:
  struct Traits {
    std::string_view name;
    // Sides may be in many pieces, `all_reduce` need not be in place, and an element's result does
    // not depend on where in a side it lies.
    bool takes_pieces = false;
    bool can_be_captured = true;  // on a device that has graphs
  };

  Engine() = default;
  Engine(const Engine&) = delete;
  Engine& operator=(const Engine&) = delete;
  // Does not wait for other ranks.
  virtual ~Engine() = default;

  [[nodiscard]] virtual Traits traits() const noexcept = 0;
  // Whether it can do this as Reduction describes it.
  [[nodiscard]] virtual bool reduces(DType dtype, Reduction reduction) const noexcept = 0;

  // On the host, blocks until the call is done. On a device, puts it on `call.stream`, and waits
  // only for new connections. After it has thrown, the call's memory is kept for good, since the
  // engine may still be using it.
  virtual void run(Call& call) = 0;

  // Throws a failure that has come to light outside any call. From any thread, and never blocks.
  virtual void check() {}
  // The group has failed: ends queued work, and tells the other ranks if it can. From any thread,
  // at most once, and perhaps while `run` is in progress. No call starts afterwards.
  virtual void abort(const std::exception_ptr& /*cause*/) noexcept {}
};

}  // namespace headrace
