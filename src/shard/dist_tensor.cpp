#include "headrace/dist_tensor.h"

#include <utility>

#include "base/errors.h"
#include "headrace/memory.h"
#include "shard/reshard_plan.h"

namespace headrace {
namespace {

Tensor new_piece(const Tensor& like, const Dims& shape, Device device) {
  return device.is_host() && !like.device.is_host() ? empty_pinned(like.dtype, shape, like.device)
                                                    : empty(like.dtype, shape, device);
}

}  // namespace

Copied<DistTensor> DistTensor::copy_to(Device device, const Order& order) const {
  DistTensor result{new_piece(local, local.shape, device), shape, sharding, name};
  Task task = copy(result.local, local, order);
  return {std::move(result), std::move(task)};
}

Copied<DistTensor> DistTensor::copy_to(const Resharder& resharder, const Sharding& to,
                                       std::optional<Device> device,
                                       const CallOptions& options) const {
  auto [results, task] = resharder.copy_to({this, 1}, {&to, 1}, device, options);
  return {std::move(results.front()), std::move(task)};
}

Copied<std::vector<DistTensor>> Resharder::copy_to(std::span<const DistTensor> tensors,
                                                   std::span<const Sharding> to,
                                                   std::optional<Device> device,
                                                   const CallOptions& options) const {
  if (tensors.size() != to.size()) {
    fail(Kind::invalid, "there are ", to.size(), " shardings for ", tensors.size(),
         " tensors; give one sharding for each tensor");
  }
  std::vector<DistTensor> results;
  results.reserve(tensors.size());
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    const auto& [local, shape, sharding, name] = tensors[i];
    const Dims expected = to[i].local_shape(shape, rank());
    results.push_back(
        {new_piece(local, expected, device.value_or(local.device)), shape, to[i], name});
  }
  Task task = copy(results, tensors, options);
  return {std::move(results), std::move(task)};
}

std::string describe_plan(DType dtype, const Dims& shape, const Sharding& from, const Sharding& to,
                          int rank) {
  const shard::ReshardSpec spec{dtype, shape, from, to, PTRDIFF_MAX};
  spec.check();
  return shard::ReshardPlan(spec, rank).describe();
}

}  // namespace headrace
