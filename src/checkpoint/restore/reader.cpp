#include "checkpoint/restore/reader.h"

#include <algorithm>
#include <atomic>
#include <memory>
#include <utility>

#include "base/errors.h"
#include "base/process.h"
#include "memory/pages.h"
#include "memory/pool.h"
#include "trace/timeline.h"

namespace headrace {
namespace {

// Reads are small, so that all the blocks in flight fit in the processor's cache together.
constexpr std::size_t host_read_bytes = 1 << 20;
constexpr std::size_t upload_read_bytes = 4 << 20;
// A request to a server takes tens of milliseconds to start, so these are long, and many at once.
constexpr std::size_t shortest_remote_read_bytes = 2 << 20;
constexpr std::size_t longest_remote_read_bytes = 16 << 20;
// Even two cores need this many reads in flight to keep a disk busy.
constexpr unsigned fewest_threads = 8;
constexpr unsigned most_threads = 16;

// Performs the reads on a set of threads. Direct reads and uploads take their blocks from a pool of
// `budget` bytes. Without either, the blocks come from the heap, which maps no new pages each time.
class Reader {
 public:
  Reader(std::vector<CoalescedRead> reads, std::vector<Device> devices, std::size_t block_bytes,
         std::optional<std::size_t> budget)
      : reads_(std::move(reads)),
        devices_(std::move(devices)),
        block_bytes_(block_bytes),
        pool_(budget ? std::make_shared<Pool>(*budget) : nullptr) {}

  void run(std::size_t threads) {
    // The caller is one of the threads, unless there are uploads to submit.
    const bool caller_reads = devices_.empty();
    std::vector<Task> tasks;
    std::vector<Stream> streams;
    while (streams.size() + (caller_reads ? 1 : 0) < threads)
      streams.emplace_back(Device(), 0, "checkpoint reader");
    tasks.reserve(threads);
    uploads_.resize(streams.size() + 1);
    for (std::size_t i = 0; i < streams.size(); ++i)
      tasks.push_back(submit(streams[i], {.run = [this, i] { work(uploads_[i]); }}));
    const auto failure = caller_reads ? attempt([this] { work(uploads_.back()); }) : nullptr;
    for (const Task& task : tasks) task.settle();
    for (const auto& uploads : uploads_) tasks.insert(tasks.end(), uploads.begin(), uploads.end());
    for (const Task& task : tasks) task.settle();
    for (const Task& task : tasks) task.wait();
    if (failure) std::rethrow_exception(failure);
  }

 private:
  void work(std::vector<Task>& uploads) try {
    // The thread reuses its block, which so stays in this core's cache, until an upload takes it.
    Block block;
    // NOLINTNEXTLINE(*-avoid-c-arrays): a vector would clear the bytes
    const auto heap =
        std::make_unique_for_overwrite<std::byte[]>(pool_ ? 0 : block_bytes_ + page_bytes);
    std::byte* const aligned =
        heap.get() + (pool_ ? 0 : -reinterpret_cast<std::uintptr_t>(heap.get()) % page_bytes);
    for (auto reads = claim(); !reads.empty(); reads = claim()) {
      for (const CoalescedRead& read : reads) {
        if (pool_ && !block) block = pool_->acquire(block_bytes_);
        if (perform(read, block ? block->data() : aligned, block, uploads)) block = nullptr;
      }
    }
  } catch (...) {
    next_ = reads_.size();
    throw;
  }

  // Returns the next reads for this thread. They are consecutive, because threads on neighbouring
  // reads could fault in the same huge page of a new tensor, and each clear one. The claims get
  // shorter towards the end, so that all threads finish together.
  std::span<const CoalescedRead> claim() {
    constexpr std::size_t longest_claim = 16;
    const std::size_t left = reads_.size() - std::min(next_.load(), reads_.size());
    const std::size_t count = std::clamp<std::size_t>(left / most_threads, 1, longest_claim);
    const std::size_t first = std::min(next_.fetch_add(count), reads_.size());
    return std::span(reads_).subspan(first, std::min(count, reads_.size() - first));
  }

  // Reads one range into `buffer`, checks it and places it. Returns true if an upload to a device
  // now holds `block`, which then owns the buffer.
  bool perform(const CoalescedRead& read, std::byte* buffer, const Block& block,
               std::vector<Task>& uploads) const {
    if (read_in_place(read, buffer)) return false;
    const auto use = [&](const std::byte* lent) { place(read, lent, nullptr, {}, uploads); };
    if (devices_.empty() && read.file->is_remote() && read.file->lend(read.begin, read.end, use))
      return false;
    const std::size_t earlier = uploads.size();
    place(read, buffer, block, devices_, uploads, [&] {
      const timeline::Span span("read", read.end - read.begin);
      read.file->read(read.begin, read.end, buffer, read.cached ? Io::buffered : Io::direct);
    });
    return uploads.size() > earlier;
  }

  // Reads a cached range of another tool's file straight into place, if it goes to a few contiguous
  // destinations on the host. The check of our own chunks makes that copy at no extra cost.
  [[nodiscard]] bool read_in_place(const CoalescedRead& read, const std::byte* buffer) const {
    constexpr std::size_t most_items = 8;
    if (!read.file->is_foreign() || !read.cached || !devices_.empty() ||
        read.items.size() > most_items || std::ranges::any_of(read.items, &ReadItem::is_cast)) {
      return false;
    }
    const std::vector<hr_box> boxes = read.boxes_for(Device(), buffer);
    const bool is_whole = boxes.size() == 1 && boxes.front().run == read.end - read.begin;
    // A CRC takes whole chunks.
    if (!is_whole && (read.file->has_crcs() || std::ranges::any_of(boxes, &hr_box::rank)))
      return false;
    const timeline::Span span("read", read.end - read.begin);
    for (const hr_box& box : boxes) {
      const std::uint64_t begin =
          read.begin + static_cast<std::uint64_t>(static_cast<const std::byte*>(box.src) - buffer);
      read.file->read(begin, begin + box.run, static_cast<std::byte*>(box.dst), Io::buffered);
    }
    if (is_whole)
      read.file->check(read.begin, read.end, static_cast<std::byte*>(boxes.front().dst));
    return true;
  }

  std::vector<CoalescedRead> reads_;
  std::vector<Device> devices_;
  std::size_t block_bytes_;
  std::shared_ptr<Pool> pool_;
  std::atomic<std::size_t> next_ = 0;
  std::vector<std::vector<Task>> uploads_;  // of each thread
};

// Returns a length that gives every thread several reads.
std::size_t remote_read_bytes(std::span<const ReadRequest> requests) {
  std::size_t spanned = 0;
  for (const auto& [file, item] : requests) spanned += item->range.end - item->range.begin;
  return std::clamp(spanned / most_threads / 4, shortest_remote_read_bytes,
                    longest_remote_read_bytes);
}

}  // namespace

void read_into_place(std::span<const ReadRequest> requests, std::span<const Stream> streams,
                     std::optional<std::size_t> memory_budget, const ChunkSet& left_out) {
  std::vector<Device> devices = await_destinations(requests, streams);
  const bool is_remote =
      std::ranges::any_of(requests, &ChecksummedFile::is_remote, &ReadRequest::file);
  std::size_t threads =
      is_remote ? most_threads : std::clamp(usable_cores(), fewest_threads, most_threads);
  const std::size_t local_read_bytes = devices.empty() ? host_read_bytes : upload_read_bytes;
  const std::size_t read_bytes = is_remote ? remote_read_bytes(requests) : local_read_bytes;
  // The pool has twice what the threads hold, so that uploads overlap with reads.
  const std::size_t budget = std::min(memory_budget.value_or(SIZE_MAX), 2 * threads * read_bytes);
  std::vector<CoalescedRead> reads =
      plan_reads(requests, std::min(read_bytes, budget / threads), left_out);
  if (reads.empty()) return;
  find_cached(reads);
  std::size_t block_bytes = 0;
  std::size_t total_bytes = 0;
  for (const CoalescedRead& read : reads) {
    block_bytes = std::max(block_bytes, read.end - read.begin);
    total_bytes += read.end - read.begin;
  }
  // With no disk to wait for, more threads than cores would only evict each other's blocks, and a
  // thread with less than one full read would take longer to start than to finish.
  const bool only_copies = devices.empty() && std::ranges::all_of(reads, &CoalescedRead::cached);
  if (only_copies)
    threads = std::min<std::size_t>(
        {threads, usable_cores(), std::max<std::size_t>(total_bytes / host_read_bytes, 1)});
  // A block in one huge page is one segment for the disk. Small pages would split each read in two.
  if (!only_copies && block_bytes == host_read_bytes && budget >= threads * huge_page_bytes)
    block_bytes = huge_page_bytes;
  block_bytes = Pool::charge(block_bytes);
  threads = std::min({threads, reads.size(), std::max<std::size_t>(budget / block_bytes, 1)});
  // A store lends its own memory for the host's tensors, so those blocks are hardly ever touched.
  const bool needs_no_pool = only_copies || (is_remote && devices.empty());
  Reader(std::move(reads), std::move(devices), block_bytes,
         needs_no_pool ? std::nullopt : std::optional(std::max(budget, block_bytes)))
      .run(threads);
}

}  // namespace headrace
