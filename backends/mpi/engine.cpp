#include "mpi/engine.h"

#include <algorithm>
#include <atomic>
#include <cstring>
#include <list>
#include <thread>
#include <vector>

#include "base/errors.h"
#include "mpi/finalize_guard.h"

namespace headrace::mpi {
namespace {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;

// Calls are cut into slices of this size, since MPI counts in ints and allocates as much again as
// it reduces. The timeout applies to each slice.
constexpr std::size_t slice_bytes = 8 << 20;
// MPI moves nothing while we sleep, and may need a thousand polls for one slice. A wait therefore
// only yields for as long as a slow network would take, and after that it sleeps briefly.
constexpr auto least_yielding_time = 1ms;
constexpr auto yielding_time_per_byte = 10ns;
constexpr auto longest_sleep = 1ms;
constexpr auto asking_interval = 10ms;

// Returns the size of the slice of `total` bytes that starts at `offset`, which is 0 past the end.
int slice_at(std::size_t offset, std::size_t total) {
  return static_cast<int>(std::min(total - std::min(offset, total), slice_bytes));
}

// Narrower integers are left out, since Open MPI's vector code saturates their sums.
MPI_Datatype type_of(DType dtype) {
  if (dtype == DType::i32) return MPI_INT32_T;
  if (dtype == DType::i64) return MPI_INT64_T;
  if (dtype == DType::f32) return MPI_FLOAT;
  if (dtype == DType::f64) return MPI_DOUBLE;
  return MPI_DATATYPE_NULL;
}

// Min and max of floats are left out, since MPI does not say how they treat a NaN.
MPI_Op op_of(Reduction reduction, DType dtype) {
  const bool is_integer = dtype <= DType::i64;
  if (reduction == Reduction::sum) return MPI_SUM;
  if (reduction == Reduction::min && is_integer) return MPI_MIN;
  if (reduction == Reduction::max && is_integer) return MPI_MAX;
  return MPI_OP_NULL;
}

// Polls a request until it completes. Unlike MPI_Wait, polling can give up on a timeout or an
// abort.
MPI_Status await(MPI_Request& request, const Call& call) {
  const auto yielding_time =
      least_yielding_time +
      (yielding_time_per_byte * slice_at(0, std::max(call.in.bytes, call.out.bytes)));
  const auto start = Clock::now();
  for (Clock::duration next_asking = least_yielding_time;;) {
    int done = 0;
    MPI_Status status;
    {
      const FinalizeGuard guard;
      check(MPI_Test(&request, &done, &status), "an MPI request");
    }
    if (done != 0) return status;
    const Clock::duration waited = Clock::now() - start;
    if (waited >= next_asking) {
      call.context->keep_waiting(waited);
      next_asking = waited + asking_interval;
    }
    if (waited < yielding_time) {
      std::this_thread::yield();
    } else {
      std::this_thread::sleep_for(std::min<Clock::duration>(waited / 64, longest_sleep));
    }
  }
}

// Calls a non-blocking MPI function, and returns its request.
template <typename Function, typename... Arguments>
MPI_Request start(const char* name, Function function, Arguments... arguments) {
  const FinalizeGuard guard;
  MPI_Request request = MPI_REQUEST_NULL;
  check(function(arguments..., &request), name);
  return request;
}

// Calls a non-blocking MPI function, and waits for it. MPI cannot cancel a collective, so the
// request stays pending if the wait gives up.
template <typename Function, typename... Arguments>
void complete(const Call& call, const char* name, Function function, Arguments... arguments) {
  MPI_Request request = start(name, function, arguments...);
  await(request, call);
}

// A receive that is cancelled if it is destroyed before it completes, so that a late message
// overwrites nothing.
class PendingReceive {
 public:
  PendingReceive(std::byte* data, int bytes, int from, int tag, MPI_Comm comm)
      : bytes_(bytes),
        request_(start("MPI_Irecv", MPI_Irecv, data, bytes, MPI_BYTE, from, tag, comm)) {}
  PendingReceive(const PendingReceive&) = delete;
  PendingReceive& operator=(const PendingReceive&) = delete;
  ~PendingReceive() {
    if (request_ == MPI_REQUEST_NULL) return;
    // An error here is dropped, since the failure that interrupted the receive is the one to
    // report.
    attempt([this] {
      const FinalizeGuard guard;
      check(MPI_Cancel(&request_), "MPI_Cancel");
      check(MPI_Request_free(&request_), "MPI_Request_free");
    });
  }

  // Waits for the message, and returns the rank that sent it.
  int wait(const Call& call) {
    const MPI_Status status = await(request_, call);
    const FinalizeGuard guard;
    int arrived = 0;
    check(MPI_Get_count(&status, MPI_BYTE, &arrived), "MPI_Get_count");
    if (arrived != bytes_)
      fail(Kind::device, "expected ", bytes_, " bytes from MPI rank ", status.MPI_SOURCE, ", but ",
           arrived, " bytes arrived");
    return status.MPI_SOURCE;
  }

 private:
  int bytes_;
  MPI_Request request_;
};

class MpiEngine final : public Engine {
 public:
  MpiEngine(MPI_Comm parent, MPI_Group ranks, int tag);
  MpiEngine(const MpiEngine&) = delete;
  MpiEngine& operator=(const MpiEngine&) = delete;
  ~MpiEngine() override;

  [[nodiscard]] Traits traits() const noexcept override { return {.name = "MPI"}; }
  [[nodiscard]] bool reduces(DType dtype, Reduction reduction) const noexcept override {
    return type_of(dtype) != MPI_DATATYPE_NULL && op_of(reduction, dtype) != MPI_OP_NULL;
  }
  void run(Call& call) override;
  void abort(const std::exception_ptr& /*cause*/) noexcept override { aborted_ = true; }

 private:
  // Reduces to `root`, or to all ranks if it is `any_rank`. Only ranks that get the result use
  // `out`, which may equal `in`.
  void reduce(const Call& call, std::byte* in, std::byte* out, std::size_t bytes, int root) const;
  void broadcast(const Call& call, std::byte* data, std::size_t bytes, int root) const;
  void reduce_scatter(const Call& call) const;
  void all_gather(const Call& call) const;
  void exchange(const Call& call) const;
  void pass_message(Call& call) const;

  // Collectives have a communicator of their own, so that every tag is free for messages.
  MPI_Comm collectives_ = MPI_COMM_NULL;
  MPI_Comm messages_ = MPI_COMM_NULL;
  int rank_ = 0;
  int size_ = 0;
  int highest_tag_ = 0;
  std::atomic<bool> aborted_ = false;
};

MpiEngine::MpiEngine(MPI_Comm parent, MPI_Group ranks, int tag) {
  for (MPI_Comm* comm : {&collectives_, &messages_}) {
    mpi::check(MPI_Comm_create_group(parent, ranks, tag, comm), "MPI_Comm_create_group");
    mpi::check(MPI_Comm_set_errhandler(*comm, MPI_ERRORS_RETURN), "MPI_Comm_set_errhandler");
  }
  mpi::check(MPI_Comm_rank(collectives_, &rank_), "MPI_Comm_rank");
  mpi::check(MPI_Comm_size(collectives_, &size_), "MPI_Comm_size");
  int* bound = nullptr;
  int found = 0;
  mpi::check(MPI_Comm_get_attr(MPI_COMM_WORLD, MPI_TAG_UB, static_cast<void*>(&bound), &found),
             "MPI_Comm_get_attr");
  highest_tag_ = found != 0 ? *bound : INT16_MAX;
}

MpiEngine::~MpiEngine() {
  // After an abort the communicators are leaked, since requests may be pending on them.
  if (aborted_) return;
  // This fails harmlessly if MPI_Finalize has already freed them.
  attempt([this] {
    const FinalizeGuard guard;
    for (MPI_Comm* comm : {&collectives_, &messages_})
      mpi::check(MPI_Comm_free(comm), "MPI_Comm_free");
  });
}

void MpiEngine::run(Call& call) {
  switch (call.operation) {
    case Operation::all_reduce:
      return reduce(call, call.in.data(), call.out.data(), call.in.bytes, any_rank);
    case Operation::reduce:
      return reduce(call, call.in.data(), call.out.data(), call.in.bytes, call.peer);
    case Operation::reduce_scatter:
      return reduce_scatter(call);
    case Operation::broadcast: {
      const Side& side = call.peer == rank_ ? call.in : call.out;
      return broadcast(call, side.data(), side.bytes, call.peer);
    }
    case Operation::all_gather:
      return all_gather(call);
    case Operation::all_to_all:
    case Operation::gather:
    case Operation::scatter:
      return exchange(call);
    case Operation::send:
    case Operation::receive:
      return pass_message(call);
    case Operation::barrier:
      return complete(call, "MPI_Ibarrier", MPI_Ibarrier, collectives_);
  }
}

void MpiEngine::reduce(const Call& call, std::byte* in, std::byte* out, std::size_t bytes,
                       int root) const {
  MPI_Datatype type = type_of(call.dtype);
  MPI_Op op = op_of(call.reduction, call.dtype);
  const bool receives = root == any_rank || root == rank_;
  for (std::size_t at = 0; at < bytes; at += slice_bytes) {
    const int count = slice_at(at, bytes) / static_cast<int>(size_of(call.dtype));
    const void* from = receives && in == out ? MPI_IN_PLACE : in + at;
    void* to = receives ? out + at : nullptr;
    if (root == any_rank) {
      complete(call, "MPI_Iallreduce", MPI_Iallreduce, from, to, count, type, op, collectives_);
    } else {
      complete(call, "MPI_Ireduce", MPI_Ireduce, from, to, count, type, op, root, collectives_);
    }
  }
}

void MpiEngine::broadcast(const Call& call, std::byte* data, std::size_t bytes, int root) const {
  for (std::size_t at = 0; at < bytes; at += slice_bytes) {
    complete(call, "MPI_Ibcast", MPI_Ibcast, data + at, slice_at(at, bytes), MPI_BYTE, root,
             collectives_);
  }
}

// Makes one reduce for each rank. MPI's own reduce-scatter cannot be sliced, and in place it
// overwrites the first part, whichever rank that belongs to.
void MpiEngine::reduce_scatter(const Call& call) const {
  std::byte* part = call.in.data();
  for (int root = 0; root < size_; ++root, part += call.out.bytes)
    reduce(call, part, call.out.data(), call.out.bytes, root);
}

void MpiEngine::all_gather(const Call& call) const {
  const std::size_t each = call.in.bytes;
  std::byte* own = call.out.data() + (static_cast<std::size_t>(rank_) * each);
  if (own != call.in.data()) std::memcpy(own, call.in.data(), each);
  if (each <= slice_bytes) {
    return complete(call, "MPI_Iallgather", MPI_Iallgather, MPI_IN_PLACE, 0, MPI_BYTE,
                    call.out.data(), slice_at(0, each), MPI_BYTE, collectives_);
  }
  std::byte* part = call.out.data();
  for (int root = 0; root < size_; ++root, part += each) broadcast(call, part, each, root);
}

// Uses sends and receives, since MPI_Ialltoallv limits its offsets to ints as well as its counts.
void MpiEngine::exchange(const Call& call) const {
  const std::size_t longest =
      std::max(std::ranges::max(call.in.shares), std::ranges::max(call.out.shares));
  for (std::size_t at = 0; at < longest; at += slice_bytes) {
    const auto each_slice = [at](const Side& side, const auto& move) {
      std::byte* share = side.data();
      for (int rank = 0; const std::size_t bytes : side.shares) {
        if (at < bytes) move(share + at, slice_at(at, bytes), rank);
        share += bytes;
        ++rank;
      }
    };
    std::list<PendingReceive> receives;
    std::vector<MPI_Request> sends;
    each_slice(call.out, [&](std::byte* data, int bytes, int from) {
      receives.emplace_back(data, bytes, from, 0, collectives_);
    });
    each_slice(call.in, [&](std::byte* data, int bytes, int to) {
      sends.push_back(start("MPI_Isend", MPI_Isend, data, bytes, MPI_BYTE, to, 0, collectives_));
    });
    for (PendingReceive& receive : receives) receive.wait(call);
    for (MPI_Request& send : sends) await(send, call);
  }
}

void MpiEngine::pass_message(Call& call) const {
  if (call.tag > highest_tag_) {
    fail(Kind::invalid, "the tag of ", call.context->describe(),
         " is too high for this MPI, whose MPI_TAG_UB is ", highest_tag_,
         ": each tag takes two of MPI's");
  }
  for (std::size_t at = 0; at < call.in.bytes; at += slice_bytes) {
    complete(call, "MPI_Isend", MPI_Isend, call.in.data() + at, slice_at(at, call.in.bytes),
             MPI_BYTE, call.peer, call.tag, messages_);
  }
  for (std::size_t at = 0; at < call.out.bytes; at += slice_bytes) {
    const int from = call.peer == any_rank ? MPI_ANY_SOURCE : call.peer;
    call.peer = PendingReceive(call.out.data() + at, slice_at(at, call.out.bytes), from, call.tag,
                               messages_)
                    .wait(call);
  }
}

}  // namespace

std::unique_ptr<Engine> make_engine(MPI_Comm parent, MPI_Group ranks, int tag) {
  return std::make_unique<MpiEngine>(parent, ranks, tag);
}

}  // namespace headrace::mpi
