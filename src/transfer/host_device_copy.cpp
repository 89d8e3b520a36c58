#include "transfer/host_device_copy.h"

#include <algorithm>
#include <cstddef>
#include <mutex>
#include <utility>

#include "memory/pool.h"
#include "transfer/batched_copy.h"
#include "transfer/bounce_copy.h"
#include "transfer/copy_chain.h"

namespace headrace {
namespace {

constexpr std::size_t staged_chunk_bytes = 8 << 20;
constexpr std::size_t small_block_bytes = 256 << 10;

// Holds the staging memory and host streams of one copy queue of one device. They are not shared,
// so that a stalled copy delays no other queue.
struct Staging {
  [[nodiscard]] Block acquire(std::size_t bytes, Device device) const {
    return bytes <= small_block_bytes ? small->acquire(small_block_bytes, device)
                                      : large->acquire(staged_chunk_bytes, device);
  }

  // Each pool has blocks of one size, so no block is ever evicted. Unpinning one would wait for the
  // device.
  std::shared_ptr<Pool> small = std::make_shared<Pool>(16 * small_block_bytes);
  std::shared_ptr<Pool> large = std::make_shared<Pool>(8 * staged_chunk_bytes);
  // Blocks are acquired on one stream, in the order of submission, so a chunk that holds a block
  // never waits for a chunk that has none.
  Stream acquire_stream{{}, 0, "staging"};
  Stream unstage_stream{{}, 0, "unstaging"};
  std::mutex submit_mutex;
};

// Identifies the bytes [begin, end) of one box.
struct BoxRange {
  Box box;
  std::size_t begin;
  std::size_t end;
};

struct Chunk {
  std::vector<BoxRange> ranges;
  std::size_t bytes = 0;

  [[nodiscard]] std::vector<hr_box> direct() const {
    std::vector<hr_box> boxes;
    boxes.reserve(ranges.size());
    for (const auto& [box, begin, end] : ranges) box.lower(begin, end, boxes);
    return boxes;
  }

  // Returns the copies from the source into `block` if `filling`, and otherwise from `block` to the
  // destination.
  [[nodiscard]] std::vector<hr_box> staged(std::byte* block, bool filling) const {
    std::vector<hr_box> boxes;
    for (const auto& [box, begin, end] : ranges) {
      filling ? box.pack(begin, end, block, boxes) : box.unpack(begin, end, block, boxes);
      block += end - begin;
    }
    return boxes;
  }
};

// Splits the boxes into chunks. There is always at least one, since an empty copy still takes its
// place in the stream.
std::vector<Chunk> split_into_chunks(std::span<const Box> boxes, std::size_t chunk_bytes) {
  std::vector<Chunk> chunks(1);
  for (const Box& box : boxes) {
    for (std::size_t begin = 0; begin < box.bytes();) {
      if (chunks.back().bytes == chunk_bytes) chunks.emplace_back();
      Chunk& chunk = chunks.back();
      const std::size_t taken = std::min(box.bytes() - begin, chunk_bytes - chunk.bytes);
      chunk.ranges.push_back({box, begin, begin + taken});
      chunk.bytes += taken;
      begin += taken;
    }
  }
  return chunks;
}

std::vector<Range> ranges_of(const std::vector<hr_box>& boxes, Range (*end)(const hr_box&)) {
  std::vector<Range> ranges(boxes.size());
  std::ranges::transform(boxes, ranges.begin(), end);
  return ranges;
}

Task start_pinned_copy(std::span<const Box> boxes, HostDeviceCopy& transfer) {
  CopyChain chain(transfer.stream);
  for (const Chunk& chunk : split_into_chunks(boxes, CopyChain::chunk_bytes)) {
    std::vector<hr_box> direct = chunk.direct();
    auto reads = ranges_of(direct, src_range);
    auto writes = ranges_of(direct, dst_range);
    Op op = batch_op(transfer.stream.device(), transfer.queue.direction, std::move(direct));
    op.reads = std::move(reads);
    op.writes = std::move(writes);
    op.after = std::exchange(transfer.after, {});
    op.holds = transfer.holds;
    op.name = transfer.queue.name();
    op.bytes = chunk.bytes;
    chain.submit(std::move(op));
  }
  chain.join();
  return chain.last();
}

// Holds a chunk and its staging block. The block returns to its pool when the chunk's last op has
// ended.
struct StagedChunk {
  Chunk chunk;
  Device device;
  std::shared_ptr<const void> holds;
  Block block{};

  void take_block(const Staging& staging) { block = staging.acquire(chunk.bytes, device); }
  void copy_on_host(bool filling) const { copy_now(chunk.staged(block->data(), filling), true); }
  void copy_on_device(hr_stream stream, hr_direction direction) const {
    const Op op = batch_op(device, direction, chunk.staged(block->data(), direction == HR_TO_HOST));
    if (op.enqueue) op.enqueue(stream);
  }
};

Task start_pageable_copy(std::span<const Box> boxes, HostDeviceCopy& transfer) {
  const hr_direction direction = transfer.queue.direction;
  auto& staging = per_queue<Staging>(transfer.stream.device(), transfer.queue);
  // These tasks may still be writing a source on the host. Device work counts only if some source
  // is pinned, since a device cannot write pageable memory.
  std::vector<Task> producers = transfer.after;
  if (direction == HR_FROM_HOST && transfer.pinned == Pinned::some) {
    producers.push_back(submit(transfer.stream, {}));
  } else {
    std::erase_if(producers, [](const Task& task) { return !task.device().is_host(); });
  }

  const std::scoped_lock lock(staging.submit_mutex);
  CopyChain chain(transfer.stream);
  Task unstaged;
  for (Chunk& chunk : split_into_chunks(boxes, staged_chunk_bytes)) {
    const std::vector<hr_box> ends = chunk.direct();
    const std::size_t bytes = chunk.bytes;
    const auto staged =
        std::make_shared<StagedChunk>(std::move(chunk), transfer.stream.device(), transfer.holds);
    Op take{.run = [staged, &staging] { staged->take_block(staging); }};
    Op send{.after = std::exchange(transfer.after, {}),
            .enqueue = [staged, direction](hr_stream on) { staged->copy_on_device(on, direction); },
            .blocks = has_many_short_runs(transfer.stream.device(), ends),
            .name = transfer.queue.name(),
            .bytes = bytes};
    if (direction == HR_FROM_HOST) {
      take = {.reads = ranges_of(ends, src_range),
              .after = producers,
              .run =
                  [staged, &staging] {
                    staged->take_block(staging);
                    staged->copy_on_host(true);
                  },
              .name = "stage",
              .bytes = bytes};
      send.writes = ranges_of(ends, dst_range);
    } else {
      send.reads = ranges_of(ends, src_range);
    }
    send.after.push_back(submit(staging.acquire_stream, std::move(take)));
    chain.submit(std::move(send));
    if (direction == HR_TO_HOST) {
      unstaged = submit(staging.unstage_stream, {.writes = ranges_of(ends, dst_range),
                                                 .after = {chain.last(), unstaged},
                                                 .run = [staged] { staged->copy_on_host(false); },
                                                 .name = "unstage",
                                                 .bytes = bytes});
    }
  }
  chain.join();
  return direction == HR_TO_HOST ? unstaged : chain.last();
}

}  // namespace

Task start_host_device_copy(std::span<const Box> boxes, HostDeviceCopy transfer) {
  return transfer.pinned == Pinned::all ? start_pinned_copy(boxes, transfer)
                                        : start_pageable_copy(boxes, transfer);
}

}  // namespace headrace
