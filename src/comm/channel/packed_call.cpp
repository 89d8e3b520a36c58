#include "comm/channel/packed_call.h"

#include <utility>

#include "memory/pages.h"
#include "runtime/range_set.h"
#include "transfer/box.h"

namespace headrace {
namespace {

constexpr std::size_t scratch_alignment = 256;
// For runs shorter than this, packing is faster than listing each run as a piece.
constexpr std::size_t least_run_bytes = 512;

// Splits a tensor into runs of contiguous bytes, one for each index of its first `axes` axes.
struct Runs {
  explicit Runs(const Tensor& tensor) : axes(tensor.shape.size()), bytes(size_of(tensor.dtype)) {
    for (; axes > 0; --axes) {
      const std::int64_t extent = tensor.shape[axes - 1];
      if (extent > 1 && std::cmp_not_equal(tensor.strides[axes - 1], bytes)) return;
      bytes *= static_cast<std::size_t>(extent);
    }
  }

  template <typename Visit>
  void each(const Tensor& tensor, std::size_t axis, std::byte* data, const Visit& visit) const {
    if (axis == axes) return visit(data, bytes);
    for (std::int64_t i = 0; i < tensor.shape[axis]; ++i) {
      each(tensor, axis + 1, data + (i * tensor.strides[axis]), visit);
    }
  }

  std::size_t axes;
  std::size_t bytes;
};

}  // namespace

void PackedCall::Placement::find(std::span<const Tensor> tensors, bool takes_pieces, Side& side) {
  const auto add = [&](std::byte* data, std::size_t bytes) {
    if (only.bytes > 0 && only.data + only.bytes == data) {
      only.bytes += bytes;
    } else if (const Piece last = std::exchange(only, {data, bytes, side.bytes}); last.bytes > 0) {
      several.push_back(last);
    }
    side.bytes += bytes;
  };
  for (const Tensor& tensor : tensors) {
    auto* data = static_cast<std::byte*>(tensor.data);
    const std::size_t bytes = tensor.bytes();
    if (bytes == 0) continue;
    const Runs runs(tensor);
    if (runs.axes > 0 && takes_pieces && !staged && runs.bytes >= least_run_bytes) {
      runs.each(tensor, 0, data, add);
    } else {
      staged = staged || runs.axes > 0;
      add(data, bytes);
    }
  }
  if (several.empty()) {
    side.pieces = {&only, side.bytes == 0 ? 0U : 1U};
  } else {
    several.push_back(only);
    side.pieces = several;
    staged = staged || !takes_pieces;
  }
}

void PackedCall::Placement::move_to(std::byte* scratch, Side& side) {
  only = {scratch, side.bytes};
  side.pieces = {&only, 1};
}

PackedCall::PackedCall(const Request& request, int rank, bool takes_pieces)
    : call{.operation = request.operation,
           .dtype = request.dtype(),
           .reduction = request.reduction,
           .peer = request.peer,
           .tag = request.tag,
           .in = {.shares = request.in_shares},
           .out = {.shares = request.out_shares},
           .signature = request.signature(rank)},
      request_(request),
      in_place_(request.operation <= Operation::reduce && request.in.data() == request.out.data()) {
  in_.find(request.in, takes_pieces, call.in);
  if (in_place_) {
    call.out = call.in;
    return;
  }
  out_.find(request.out, takes_pieces, call.out);
  in_.staged = in_.staged || (!out_.staged && sides_collide(rank));
}

bool PackedCall::sides_collide(int rank) const {
  const auto& [in, out] = std::tie(call.in, call.out);
  if (in.bytes == 0 || out.bytes == 0 || call.operation == Operation::all_reduce) return false;
  if (in.pieces.size() == 1 && out.pieces.size() == 1) {
    const auto is_own_part = [rank](const Side& part, const Side& whole) {
      return part.data() == whole.data() + (static_cast<std::size_t>(rank) * part.bytes);
    };
    if (call.operation == Operation::all_gather && is_own_part(in, out)) return false;
    if (call.operation == Operation::reduce_scatter && is_own_part(out, in)) return false;
  }
  Op access = request_.declaration();
  RangeSet writes(std::move(access.writes));
  return RangeSet(std::move(access.reads)).intersects(writes);
}

std::size_t PackedCall::staged_input_bytes() const noexcept {
  return in_.staged ? round_up(call.in.bytes, scratch_alignment) : 0;
}

std::size_t PackedCall::scratch_bytes() const noexcept {
  return staged_input_bytes() + (out_.staged ? call.out.bytes : 0);
}

void PackedCall::use(std::byte* scratch) {
  if (in_.staged) {
    in_.move_to(scratch, call.in);
    std::byte* next = scratch;
    for (const Tensor& tensor : request_.in) {
      Box::row_major(tensor).pack(0, tensor.bytes(), next, packing);
      next += tensor.bytes();
    }
  }
  if (in_place_) call.out = call.in;
  if (out_.staged) out_.move_to(scratch + staged_input_bytes(), call.out);
  if (out_.staged || (in_place_ && in_.staged)) {
    const std::byte* next = call.out.data();
    for (const Tensor& tensor : request_.out) {
      Box::row_major(tensor).unpack(0, tensor.bytes(), next, unpacking);
      next += tensor.bytes();
    }
  }
}

}  // namespace headrace
