#include <utility>
#include <vector>

#include "base/errors.h"
#include "headrace/transfer.h"
#include "transfer/copy_request.h"

namespace headrace {
namespace {

std::size_t resolve_axis(int axis, const Tensor& tensor) {
  const auto rank = static_cast<int>(tensor.shape.size());
  if (axis < -rank || axis >= rank) {
    fail(Kind::invalid, describe(tensor.dtype, tensor.shape), " has no axis ", axis);
  }
  return static_cast<std::size_t>(axis < 0 ? axis + rank : axis);
}

using MakeBox = Box (*)(const Tensor& whole, std::int64_t offset, const Tensor& piece);

std::vector<Box> tile(const Tensor& whole, std::span<const Tensor> pieces, int axis, MakeBox make) {
  whole.validate();
  const Dims shape = concat_shape(pieces, axis);
  if (whole.dtype != pieces.front().dtype || whole.shape != shape) {
    fail(Kind::invalid, "the pieces add up to ", describe(pieces.front().dtype, shape),
         ", but the whole is ", describe(whole.dtype, whole.shape));
  }
  const std::size_t along = resolve_axis(axis, whole);
  std::vector<Box> boxes;
  boxes.reserve(pieces.size());
  std::int64_t offset = 0;
  for (const Tensor& piece : pieces) {
    boxes.push_back(make(whole, offset, piece));
    offset += piece.shape[along] * whole.strides[along];
  }
  return boxes;
}

}  // namespace

Dims concat_shape(std::span<const Tensor> pieces, int axis) {
  if (pieces.empty()) fail(Kind::invalid, "concat and split need at least one piece");
  const Tensor& first = pieces.front();
  const std::size_t along = resolve_axis(axis, first);
  Dims shape = first.shape;
  shape[along] = 0;
  for (const Tensor& piece : pieces) {
    piece.validate();
    bool fits = piece.dtype == first.dtype && piece.shape.size() == shape.size();
    for (std::size_t i = 0; fits && i < shape.size(); ++i) {
      fits = i == along || piece.shape[i] == shape[i];
    }
    if (!fits || __builtin_add_overflow(shape[along], piece.shape[along], &shape[along])) {
      fail(Kind::invalid, "piece ", &piece - &first, " is ", describe(piece.dtype, piece.shape),
           ", which does not join ", describe(first.dtype, first.shape), " along axis ", axis,
           "; the dtype and all other axes must match");
    }
  }
  return shape;
}

CopyRequest CopyRequest::concat(std::span<const Tensor> pieces, int axis, const Tensor& out) {
  return {"concat", tile(out, pieces, axis, Box::into), {&out, 1}, pieces};
}

CopyRequest CopyRequest::split(const Tensor& whole, std::span<const Tensor> outs, int axis) {
  return {"split", tile(whole, outs, axis, Box::out_of), outs, {&whole, 1}};
}

Task concat(std::span<const Tensor> pieces, int axis, const Tensor& out, const Order& order) {
  return CopyRequest::concat(pieces, axis, out).start_tracked(order);
}

Task split(const Tensor& whole, std::span<const Tensor> outs, int axis, const Order& order) {
  return CopyRequest::split(whole, outs, axis).start_tracked(order);
}

}  // namespace headrace
