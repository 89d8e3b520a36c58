#include "checkpoint/restore/coalesced_read.h"

#include <algorithm>
#include <tuple>
#include <utility>

#include "memory/pages.h"
#include "trace/timeline.h"
#include "transfer/batched_copy.h"
#include "transfer/copy_queues.h"

namespace headrace {
namespace {

// Asking what the page cache holds takes a memory mapping, so one answer serves this many bytes.
constexpr std::uint64_t cache_probe_bytes = 32 << 20;
// A lone read of at most this many bytes goes through the page cache without that question.
constexpr std::uint64_t unprobed_read_bytes = 64 << 10;

}  // namespace

void CoalescedRead::drop_repeated_items() {
  std::ranges::sort(items);
  items.erase(std::ranges::unique(items).begin(), items.end());
}

std::vector<hr_box> CoalescedRead::boxes_for(Device device, const std::byte* buffer) const {
  std::vector<hr_box> boxes;
  for (const ReadItem* each : items) {
    if (each->device == device && !each->is_cast()) each->unpack(begin, end, buffer, boxes);
  }
  return boxes;
}

std::vector<CoalescedRead> plan_reads(std::span<const ReadRequest> requests, std::size_t read_bytes,
                                      const ChunkSet& left_out) {
  // This lists the file and offset of each chunk, once for each request that needs it.
  std::vector<std::tuple<std::size_t, std::uint64_t, const ReadRequest*>> needs;
  for (const ReadRequest& each : requests) {
    const std::uint64_t chunk = each.file->record().chunk_bytes;
    for (auto at = each.item->next_byte(0); at;
         at = each.item->next_byte(round_up(*at + 1, chunk))) {
      const std::uint64_t begin = *at / chunk * chunk;
      if (!left_out.contains({each.item->file, begin}))
        needs.emplace_back(each.item->file, begin, &each);
    }
  }
  std::ranges::sort(needs);

  std::vector<CoalescedRead> reads;
  for (const auto& [number, begin, each] : needs) {
    const FileRecord& record = each->file->record();
    const std::uint64_t end = std::min(begin + record.chunk_bytes, record.data_bytes);
    const bool joins = !reads.empty() && reads.back().file == each->file &&
                       (reads.back().end == end ||
                        (reads.back().end == begin && end - reads.back().begin <= read_bytes));
    CoalescedRead& read = joins ? reads.back() : reads.emplace_back(each->file, begin, end);
    read.end = end;
    read.items.push_back(each->item);
  }
  for (CoalescedRead& read : reads) read.drop_repeated_items();
  return reads;
}

void find_cached(std::span<CoalescedRead> reads) {
  if (reads.size() == 1 && reads.front().end - reads.front().begin <= unprobed_read_bytes) {
    reads.front().cached = true;
    return;
  }
  const CoalescedRead* probed = nullptr;
  for (CoalescedRead& read : reads) {
    if (probed != nullptr && probed->file == read.file &&
        read.begin - probed->begin < cache_probe_bytes) {
      read.cached = probed->cached;
    } else {
      const std::uint64_t end =
          std::min(read.begin + cache_probe_bytes, read.file->record().data_bytes);
      read.cached = read.file->is_cached(read.begin, end);
      probed = &read;
    }
  }
}

std::vector<Device> await_destinations(std::span<const ReadRequest> requests,
                                       std::span<const Stream> streams) {
  std::vector<Range> writes;
  std::vector<Device> devices;
  for (const auto& [file, each] : requests) {
    writes.push_back(each->range);
    if (!each->device.is_host() && std::ranges::count(devices, each->device) == 0) {
      devices.push_back(each->device);
    }
  }
  for (const Task& earlier : conflicts({}, std::move(writes))) earlier.settle();
  for (const Stream& stream : streams) stream.synchronize();
  return devices;
}

void place(const CoalescedRead& read, const std::byte* buffer, const Block& block,
           std::span<const Device> devices, std::vector<Task>& uploads,
           const std::function<void()>& fill) {
  std::vector<hr_box> on_host = read.boxes_for(Device(), buffer);
  if (!std::ranges::is_sorted(on_host, {}, &hr_box::src))
    std::ranges::sort(on_host, {}, &hr_box::src);
  // Page faults come before the read, since they would drive its bytes out of the cache.
  for (const hr_box& box : on_host) {
    if (box.rank == 0) fault_in(box.dst, box.run);
  }
  if (fill) fill();
  const timeline::Span span("check and place");
  read.file->check(read.begin, read.end, buffer, on_host);
  for (const ReadItem* each : read.items) {
    if (each->is_cast()) each->cast(read.begin, read.end, buffer);
  }
  for (const Device device : devices) {
    if (auto boxes = read.boxes_for(device, buffer); !boxes.empty()) {
      block->pin(device);
      Op op = batch_op(device, HR_FROM_HOST, std::move(boxes));
      op.holds = block;
      op.name = "upload";
      uploads.push_back(submit(side_stream(device, {HR_FROM_HOST}), std::move(op)));
    }
  }
}

}  // namespace headrace
