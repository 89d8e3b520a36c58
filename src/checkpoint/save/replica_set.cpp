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

// Enough for buffers, counters and generators. Comparing more takes less time than copying it.
constexpr std::size_t most_copied_bytes = 32 << 20;

std::uint64_t digest_of(std::string_view bytes) {
  return simd::kernels().checksum(bytes.data(), bytes.size());
}

}  // namespace

Replicas::Replicas(Layout& layout, std::span<const DeviceUse> uses,
                   std::optional<std::size_t> budget) {
  std::vector<Stream> streams;
  for (const DeviceUse& use : uses) streams.push_back(use.stream);

  std::vector<Stored*> restless;
  std::size_t bytes = 0;
  for (Stored& stored : layout.stored()) {
    if (stored.sole || stored.tensor.bytes() == 0) continue;
    indices_.push_back(stored.index);
    if (stored.timing == Timing::by_fence && stored.tensor.device.is_host()) {
      timing_ = Timing::by_fence;
    } else {
      restless.push_back(&stored);
      bytes += round_up(stored.tensor.bytes(), tensor_alignment);
    }
  }
  if (bytes > std::min(most_copied_bytes, budget.value_or(SIZE_MAX) / 8)) {
    timing_ = Timing::at_call;
  } else if (bytes > 0) {
    copy(restless, bytes, streams, layout);
  }

  std::vector<const Stored*> tensors;
  tensors.reserve(indices_.size());
  for (const std::size_t index : indices_) tensors.push_back(&layout.stored()[index]);
  fingerprints_.emplace(std::move(tensors), streams);
}

void Replicas::copy(std::span<Stored* const> restless, std::size_t bytes,
                    std::span<const Stream> streams, const Layout& layout) {
  const auto on_device = std::ranges::find_if(
      restless, [](const Stored* each) { return !each->tensor.device.is_host(); });
  const Dims shape{static_cast<std::int64_t>(bytes)};
  copies_ = on_device == restless.end()
                ? empty(DType::u8, shape)
                : empty_pinned(DType::u8, shape, (*on_device)->tensor.device);

  auto* next = static_cast<std::byte*>(copies_.data);
  const auto move_from = [&](Device device, std::vector<Range>& reads) {
    std::vector<hr_box> boxes;
    for (Stored* stored : restless) {
      Tensor& tensor = stored->tensor;
      if (tensor.device != device || stored->timing == Timing::any_time) continue;
      reads.push_back(tensor.range());
      Box::row_major(tensor).pack(0, tensor.bytes(), next, boxes);
      tensor = Tensor::over(next, tensor.dtype, tensor.shape);
      stored->timing = Timing::any_time;
      stored->guard = nullptr;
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
    op.holds = std::make_shared<std::pair<Owners, Tensor>>(layout.owners(), copies_);
    copying_.push_back(submit(stream, std::move(op)));
  }
}

Holdings Replicas::holdings(const Layout& layout,
                            const std::map<std::string, std::string>& files) const {
  for (const Task& task : copying_) task.wait();
  const std::vector<std::uint64_t> contents = fingerprints_->take();

  std::vector<std::uint64_t> names(layout.stored().size());
  for (const auto& entry : layout.entries()) {
    for (const auto& [name, index, portion] : entry.tensors) {
      if (names[index] != 0) continue;  // tied, and known by its first name
      const Tensor& tensor = layout.stored()[index].tensor;
      std::string identity;
      for (const std::string* words : {&entry.entry, &name}) wire::put(identity, *words);
      wire::put(identity, tensor.dtype);
      wire::put(identity, tensor.shape);
      if (portion) wire::put(identity, portion->origin);
      names[index] = digest_of(identity);
    }
  }

  Holdings holdings;
  for (const Stored& stored : layout.stored())
    holdings.other_bytes += stored.sole ? stored.tensor.bytes() : 0;
  for (const std::size_t index : indices_) {
    holdings.shared.push_back(
        {names[index], contents[holdings.shared.size()], layout.stored()[index].tensor.bytes()});
  }
  for (const auto& [name, content] : files)
    holdings.shared.push_back({digest_of(name), digest_of(content), content.size()});
  return holdings;
}

}  // namespace headrace
