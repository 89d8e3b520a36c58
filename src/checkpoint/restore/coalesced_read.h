// The steps of a read that do not depend on where its bytes come from: storage, or another rank.
#pragma once

#include <cstddef>
#include <functional>
#include <span>
#include <vector>

#include "checkpoint/restore/checkpoint_source.h"
#include "checkpoint/restore/read_item.h"
#include "headrace/stream.h"
#include "memory/pool.h"

namespace headrace {

// Pairs an item with the open file that holds its bytes.
struct ReadRequest {
  const ChecksummedFile* file;
  const ReadItem* item;
};

// One read of consecutive whole chunks of a file, with the items that take bytes from it.
struct CoalescedRead {
  const ChecksummedFile* file;
  std::uint64_t begin;
  std::uint64_t end;
  std::vector<const ReadItem*> items{};
  bool cached = false;

  void drop_repeated_items();
  // Returns the copies from `buffer`, which holds the range, to the items on `device`.
  [[nodiscard]] std::vector<hr_box> boxes_for(Device device, const std::byte* buffer) const;
};

// Merges the chunks that the requests need into reads of up to `read_bytes`, or of one chunk.
std::vector<CoalescedRead> plan_reads(std::span<const ReadRequest> requests, std::size_t read_bytes,
                                      const ChunkSet& left_out = {});

// Marks the reads that the page cache can serve.
void find_cached(std::span<CoalescedRead> reads);

// Waits for the work on `streams`, and for pending operations that use the items' destinations.
// Returns the devices of those, other than the host.
std::vector<Device> await_destinations(std::span<const ReadRequest> requests,
                                       std::span<const Stream> streams);

// Checks the range in `buffer`, and puts it in place. If there is a `fill`, that first reads it
// into the buffer. Copies to `devices` hold `block`, which owns the buffer, and are added to
// `uploads`.
void place(const CoalescedRead& read, const std::byte* buffer, const Block& block,
           std::span<const Device> devices, std::vector<Task>& uploads,
           const std::function<void()>& fill = {});

}  // namespace headrace
