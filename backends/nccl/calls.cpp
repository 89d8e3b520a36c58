#include "nccl/calls.h"

#include <exception>

#include "base/errors.h"

namespace headrace::nccl {
namespace {

std::optional<Operator> operator_of(Reduction reduction) {
  switch (reduction) {
    case Reduction::sum:
      return Operator::sum;
    case Reduction::product:
      return Operator::product;
    case Reduction::min:
      return Operator::min;
    case Reduction::max:
      return Operator::max;
    case Reduction::average:
      return Operator::average;
    default:
      return std::nullopt;
  }
}

std::optional<Operator> logical_operator_of(Reduction reduction) {
  using enum Reduction;
  if (reduction == sum || reduction == max || reduction == bit_or) return Operator::max;
  if (reduction == product || reduction == min || reduction == bit_and) return Operator::min;
  return std::nullopt;
}

// Returns NCCL's type for an element, or for each half of a complex element. Floats of 8 bits are
// left out, because only some GPUs reduce them and every rank must make the same choice.
std::optional<Type> type_of(DType dtype) {
  switch (dtype) {
    case DType::boolean:
    case DType::u8:
      return Type::u8;
    case DType::i8:
      return Type::i8;
    case DType::u32:
      return Type::u32;
    case DType::i32:
      return Type::i32;
    case DType::u64:
      return Type::u64;
    case DType::i64:
      return Type::i64;
    case DType::bf16:
      return Type::bf16;
    case DType::f16:
    case DType::c32:
      return Type::f16;
    case DType::f32:
    case DType::c64:
      return Type::f32;
    case DType::f64:
    case DType::c128:
      return Type::f64;
    default:
      return std::nullopt;
  }
}

void reduce(const Library& nccl, const Call& call, Handle communicator) {
  const auto [type, op, width] = arithmetic_of(call.dtype, call.reduction).value();
  const std::byte* in = call.in.data();
  std::byte* out = call.out.data();
  if (call.operation == Operation::reduce) {
    return nccl.Reduce(in, out, call.in.bytes / width, type, op, call.peer, communicator,
                       call.stream);
  }
  const auto& entry = call.operation == Operation::all_reduce ? nccl.AllReduce : nccl.ReduceScatter;
  entry(in, out, call.out.bytes / width, type, op, communicator, call.stream);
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

std::optional<Arithmetic> arithmetic_of(DType dtype, Reduction reduction) noexcept {
  const auto type = type_of(dtype);
  const auto op = dtype == DType::boolean ? logical_operator_of(reduction) : operator_of(reduction);
  if (!type || !op) return std::nullopt;
  // NCCL's average of integers is not used, because its sum wraps before the division.
  if (dtype <= DType::i64 && op == Operator::average) return std::nullopt;
  const bool is_complex = dtype >= DType::c32 && dtype <= DType::c128;
  if (is_complex && op != Operator::sum && op != Operator::average) return std::nullopt;
  return Arithmetic{*type, *op, size_of(dtype) / (is_complex ? 2 : 1)};
}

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
