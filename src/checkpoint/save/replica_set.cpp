#include "checkpoint/save/replica_set.h"

#include <algorithm>
#include <utility>

#include "checkpoint/coordinator/serialization.h"
#include "headrace/memory.h"
#include "memory/pages.h"
#include "simd/kernels.h"
#include "transfer/batched_copy.h"
#include "transfer/box.h"

namespace headrace {
namespace {

// This is enough for buffers, counters and generators. Above it, comparing takes less time than
// copying.
constexpr std::size_t most_copied_bytes = 32 << 20;

std::uint64_t digest_of(std::string_view bytes) {
  return simd::kernels().checksum(bytes.data(), bytes.size());
}

}  // namespace

ReplicaSet::ReplicaSet(SavePlan& plan, std::span<const DeviceUse> uses,
                       std::optional<std::size_t> budget) {
  std::vector<Stream> streams;
  for (const DeviceUse& use : uses) streams.push_back(use.stream);

  std::vector<WriteItem*> unguarded;
  std::size_t bytes = 0;
  for (WriteItem& item : plan.items()) {
    if (item.sole || item.tensor.bytes() == 0) continue;
    indices_.push_back(item.index);
    if (item.deadline == CopyDeadline::by_fence && item.tensor.device.is_host()) {
      deadline_ = CopyDeadline::by_fence;
    } else {
      unguarded.push_back(&item);
      bytes += round_up(item.tensor.bytes(), tensor_alignment);
    }
  }
  if (bytes > std::min(most_copied_bytes, budget.value_or(SIZE_MAX) / 8)) {
    deadline_ = CopyDeadline::at_call;
  } else if (bytes > 0) {
    copy(unguarded, bytes, streams, plan);
  }

  std::vector<const WriteItem*> tensors;
  tensors.reserve(indices_.size());
  for (const std::size_t index : indices_) tensors.push_back(&plan.items()[index]);
  fingerprints_.emplace(std::move(tensors), streams);
}

void ReplicaSet::copy(std::span<WriteItem* const> unguarded, std::size_t bytes,
                      std::span<const Stream> streams, const SavePlan& plan) {
  const auto on_device = std::ranges::find_if(
      unguarded, [](const WriteItem* each) { return !each->tensor.device.is_host(); });
  const Dims shape{static_cast<std::int64_t>(bytes)};
  copies_ = on_device == unguarded.end()
                ? empty(DType::u8, shape)
                : empty_pinned(DType::u8, shape, (*on_device)->tensor.device);

  auto* next = static_cast<std::byte*>(copies_.data);
  const auto move_from = [&](Device device, std::vector<Range>& reads) {
    std::vector<hr_box> boxes;
    for (WriteItem* item : unguarded) {
      Tensor& tensor = item->tensor;
      if (tensor.device != device || item->deadline == CopyDeadline::any_time) continue;
      reads.push_back(tensor.range());
      Box::row_major(tensor).pack(0, tensor.bytes(), next, boxes);
      tensor = Tensor::over(next, tensor.dtype, tensor.shape);
      item->deadline = CopyDeadline::any_time;
      item->guard = nullptr;
      next += round_up(tensor.bytes(), tensor_alignment);
    }
    return boxes;
  };
  std::vector<Range> reads;
  copy_now(move_from(Device(), reads), false);
  for (const Stream& stream : streams) {
    reads.clear();
    Op op = batch_op(stream.device(), HR_TO_HOST, move_from(stream.device(), reads));
    op.reads = reads;
    op.name = "snapshot replicas";
    op.holds = std::make_shared<std::pair<Owners, Tensor>>(plan.owners(), copies_);
    copying_.push_back(submit(stream, std::move(op)));
  }
}

RankReplicas ReplicaSet::replica_ids(const SavePlan& plan,
                                     const std::map<std::string, std::string>& files) const {
  for (const Task& task : copying_) task.wait();
  const std::vector<std::uint64_t> contents = fingerprints_->take();

  std::vector<std::uint64_t> names(plan.items().size());
  for (const auto& entry : plan.entries()) {
    for (const auto& [name, index, portion] : entry.tensors) {
      if (names[index] != 0) continue;  // A tied tensor is known by its first name.
      const Tensor& tensor = plan.items()[index].tensor;
      std::string identity;
      for (const std::string* words : {&entry.entry, &name}) wire::put(identity, *words);
      wire::put(identity, tensor.dtype);
      wire::put(identity, tensor.shape);
      if (portion) wire::put(identity, portion->origin);
      names[index] = digest_of(identity);
    }
  }

  RankReplicas replica_ids;
  for (const WriteItem& item : plan.items())
    replica_ids.other_bytes += item.sole ? item.tensor.bytes() : 0;
  for (const std::size_t index : indices_) {
    replica_ids.shared.push_back(
        {names[index], contents[replica_ids.shared.size()], plan.items()[index].tensor.bytes()});
  }
  for (const auto& [name, content] : files)
    replica_ids.shared.push_back({digest_of(name), digest_of(content), content.size()});
  return replica_ids;
}

}  // namespace headrace
