#include "nccl/calls.h"

#include <array>
#include <exception>

#include "base/errors.h"
#include "comm/table/reductions.h"

namespace headrace::nccl {
namespace {

// These are NCCL's values for each hr_element and each hr_operator.
constexpr std::array types{Type::u8,  Type::i8,  Type::u32,  Type::i32, Type::u64,
                           Type::i64, Type::f16, Type::bf16, Type::f32, Type::f64};
constexpr std::array operators{Operator::sum, Operator::product, Operator::min, Operator::max,
                               Operator::average};

void reduce(const Library& nccl, const Call& call, Handle communicator) {
  const ReductionSpec spec = direct_reduction_spec(call.dtype, call.reduction).value();
  const Type type = types[spec.element];
  const Operator op = operators[spec.op];
  const std::byte* in = call.in.data();
  std::byte* out = call.out.data();
  if (call.operation == Operation::reduce) {
    return nccl.Reduce(in, out, call.in.bytes / spec.width, type, op, call.peer, communicator,
                       call.stream);
  }
  const auto& entry = call.operation == Operation::all_reduce ? nccl.AllReduce : nccl.ReduceScatter;
  entry(in, out, call.out.bytes / spec.width, type, op, communicator, call.stream);
}

void broadcast(const Library& nccl, const Call& call, Handle communicator) {
  const Side& side = call.in.bytes > 0 ? call.in : call.out;
  nccl.Broadcast(side.data(), side.data(), side.bytes, Type::u8, call.peer, communicator,
                 call.stream);
}

void exchange_shares(const Library& nccl, const Call& call, Handle communicator) {
  const auto for_each_share = [&](const auto& entry, const Side& side) {
    std::byte* next = side.data();
    for (int rank = 0; const std::size_t bytes : side.shares) {
      if (bytes > 0) entry(next, bytes, Type::u8, rank, communicator, call.stream);
      next += bytes;
      ++rank;
    }
  };
  nccl.GroupStart();
  // The group is always ended. An open group would absorb this thread's later calls, including the
  // framework's.
  const auto failure = attempt([&] {
    for_each_share(nccl.Send, call.in);
    for_each_share(nccl.Recv, call.out);
  });
  const Result ended = nccl.GroupEnd.unchecked();
  if (failure) std::rethrow_exception(failure);
  nccl.errors.check(nccl.GroupEnd.name, ended);
}

}  // namespace

void issue(const Library& nccl, const Call& call, Handle communicator) {
  const Side& in = call.in;
  const Side& out = call.out;
  switch (call.operation) {
    case Operation::all_reduce:
    case Operation::reduce:
    case Operation::reduce_scatter:
      return reduce(nccl, call, communicator);
    case Operation::broadcast:
      return broadcast(nccl, call, communicator);
    case Operation::all_gather:
      return nccl.AllGather(in.data(), out.data(), in.bytes, Type::u8, communicator, call.stream);
    case Operation::all_to_all:
    case Operation::gather:
    case Operation::scatter:
      return exchange_shares(nccl, call, communicator);
    case Operation::send:
      return nccl.Send(in.data(), in.bytes, Type::u8, call.peer, communicator, call.stream);
    case Operation::receive:
      return nccl.Recv(out.data(), out.bytes, Type::u8, call.peer, communicator, call.stream);
    case Operation::barrier:
      fail(Kind::invalid, "NCCL has no barrier");
  }
}

}  // namespace headrace::nccl
