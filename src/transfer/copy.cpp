#include <utility>
#include <vector>

#include "base/errors.h"
#include "headrace/memory.h"
#include "headrace/transfer.h"
#include "transfer/copy_request.h"

namespace headrace {

CopyRequest CopyRequest::copy(std::span<const Tensor> dst, std::span<const Tensor> src) {
  if (dst.size() != src.size()) {
    fail(Kind::invalid, "there are ", dst.size(), " destinations for ", src.size(), " sources");
  }
  std::vector<Box> boxes;
  boxes.reserve(dst.size());
  for (std::size_t i = 0; i < dst.size(); ++i) {
    dst[i].validate();
    src[i].validate();
    if (dst[i].dtype != src[i].dtype || dst[i].shape != src[i].shape) {
      fail(Kind::invalid, "destination ", i, " is ", describe(dst[i].dtype, dst[i].shape),
           ", but its source is ", describe(src[i].dtype, src[i].shape), "; they must match");
    }
    boxes.push_back(Box::between(dst[i], src[i]));
  }
  return {"copy", std::move(boxes), dst, src};
}

Task copy(std::span<const Tensor> dst, std::span<const Tensor> src, const Order& order) {
  return CopyRequest::copy(dst, src).start_tracked(order);
}

Task copy(const Tensor& dst, const Tensor& src, const Order& order) {
  return copy({&dst, 1}, {&src, 1}, order);
}

Moved offload(const Tensor& tensor, const Order& order) {
  Tensor out = empty_pinned(tensor.dtype, tensor.shape, tensor.device);
  Task task = copy(out, tensor, order);
  return {std::move(out), std::move(task)};
}

Moved reload(const Tensor& tensor, Device device, const Order& order) {
  Tensor out = empty(tensor.dtype, tensor.shape, device);
  Task task = copy(out, tensor, order);
  return {std::move(out), std::move(task)};
}

}  // namespace headrace
