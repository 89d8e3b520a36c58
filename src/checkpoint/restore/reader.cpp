#include "checkpoint/restore/reader.h"

#include <algorithm>
#include <atomic>
#include <memory>
#include <mutex>
#include <tuple>
#include <utility>

#include "core/process.h"
#include "core/timeline.h"
#include "memory/pool.h"
#include "transfer/batch.h"
#include "transfer/lanes.h"

namespace headrace {
namespace {

// All the blocks in flight should fit in the processor's cache together: larger reads were slower.
constexpr std::size_t host_read_bytes = 1 << 20;
constexpr std::size_t upload_read_bytes = 4 << 20;
// Even two cores need this many reads in flight to keep a disk busy.
constexpr unsigned fewest_threads = 8;
constexpr unsigned most_threads = 16;
// Asking the page cache costs a mapping, so one answer serves this much of a file.
constexpr std::uint64_t cache_probe_bytes = 32 << 20;

// Whole chunks of one file, and all that wants some of them.
struct Read {
  const StoredFile* file;
  std::uint64_t begin;
  std::uint64_t end;
  std::vector<const Excerpt*> excerpts{};
  bool cached = false;
};

std::vector<Read> plan_reads(std::span<const Wanted> wanted, std::size_t read_bytes) {
  // Each chunk that holds a wanted byte, once for each excerpt that wants one.
  std::vector<std::tuple<std::size_t, std::uint64_t, const Wanted*>> needs;
  for (const Wanted& each : wanted) {
    const std::uint64_t chunk = each.file->record().chunk_bytes;
    for (auto at = each.excerpt->next_byte(0); at;
         at = each.excerpt->next_byte(round_up(*at + 1, chunk))) {
      needs.emplace_back(each.excerpt->file, *at / chunk * chunk, &each);
    }
  }
  std::ranges::sort(needs);

  std::vector<Read> reads;
  for (const auto& [number, begin, each] : needs) {
    const FileRecord& record = each->file->record();
    const std::uint64_t end = std::min(begin + record.chunk_bytes, record.data_bytes);
    const bool joins = !reads.empty() && reads.back().file == each->file &&
                       (reads.back().end == end ||
                        (reads.back().end == begin && end - reads.back().begin <= read_bytes));
    Read& read = joins ? reads.back() : reads.emplace_back(each->file, begin, end);
    read.end = end;
    read.excerpts.push_back(each->excerpt);
  }
  for (Read& read : reads) {
    std::ranges::sort(read.excerpts);
    read.excerpts.erase(std::ranges::unique(read.excerpts).begin(), read.excerpts.end());
  }
  return reads;
}

void find_cached(std::span<Read> reads) {
  const Read* probed = nullptr;
  for (Read& read : reads) {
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

class Reader {
 public:
  Reader(std::vector<Read> reads, std::vector<Device> devices, std::size_t block_bytes,
         std::size_t budget)
      : reads_(std::move(reads)),
        devices_(std::move(devices)),
        block_bytes_(block_bytes),
        pool_(std::make_shared<Pool>(budget)) {}

  void run(std::size_t threads) {
    std::vector<Task> tasks;
    std::vector<Stream> streams;
    while (streams.size() < threads) streams.emplace_back(Device(), 0, "checkpoint reader");
    tasks.reserve(threads);
    for (const Stream& stream : streams)
      tasks.push_back(submit(stream, {.run = [this] { work(); }}));
    for (const Task& task : tasks) task.settle();
    for (const Task& upload : uploads_) upload.settle();
    for (const Task& task : tasks) task.wait();
    for (const Task& upload : uploads_) upload.wait();
  }

 private:
  void work() try {
    Block block;  // kept from read to read, and so in this core's cache, until an upload takes it
    for (auto reads = claim(); !reads.empty(); reads = claim()) {
      for (const Read& read : reads) {
        if (!block) block = pool_->acquire(block_bytes_);
        if (perform(read, block)) block = nullptr;
      }
    }
  } catch (...) {
    next_ = reads_.size();
    throw;
  }

  // Threads on neighbouring reads could fault in the same huge page of a new tensor, and each clear
  // one. So a thread takes a stretch of them, shorter towards the end so that all finish together.
  std::span<const Read> claim() {
    constexpr std::size_t longest_claim = 16;
    const std::size_t left = reads_.size() - std::min(next_.load(), reads_.size());
    const std::size_t count = std::clamp<std::size_t>(left / most_threads, 1, longest_claim);
    const std::size_t first = std::min(next_.fetch_add(count), reads_.size());
    return std::span(reads_).subspan(first, std::min(count, reads_.size() - first));
  }

  // Says whether the block is now being uploaded.
  bool perform(const Read& read, const Block& block) {
    {
      const timeline::Span span("read", read.end - read.begin);
      read.file->read(read.begin, read.end, block->data(), !read.cached);
    }
    const timeline::Span span("check and place");
    const std::vector<hr_box> on_host = boxes_for(Device(), read, block);
    if (on_host.size() == 1 && on_host.front().run == read.end - read.begin) {
      read.file->check(read.begin, read.end, block->data(),
                       static_cast<std::byte*>(on_host.front().dst));
    } else {
      read.file->check(read.begin, read.end, block->data());
      copy_now(on_host, true);
    }
    bool uploading = false;
    for (const Device device : devices_) {
      if (auto boxes = boxes_for(device, read, block); !boxes.empty()) {
        block->pin(device);
        Op op = batch_op(device, HR_FROM_HOST, std::move(boxes));
        op.holds = block;
        op.name = "upload";
        const std::scoped_lock lock(mutex_);
        uploads_.push_back(submit(side_stream(device, {HR_FROM_HOST}), std::move(op)));
        uploading = true;
      }
    }
    return uploading;
  }

  static std::vector<hr_box> boxes_for(Device device, const Read& read, const Block& block) {
    std::vector<hr_box> boxes;
    for (const Excerpt* each : read.excerpts) {
      if (each->device == device) each->unpack(read.begin, read.end, block->data(), boxes);
    }
    return boxes;
  }

  std::vector<Read> reads_;
  std::vector<Device> devices_;
  std::size_t block_bytes_;
  std::shared_ptr<Pool> pool_;
  std::atomic<std::size_t> next_ = 0;
  std::mutex mutex_;
  std::vector<Task> uploads_;
};

}  // namespace

void read_into_place(std::span<const Wanted> wanted, std::span<const Stream> streams,
                     std::optional<std::size_t> memory_budget) {
  std::vector<Range> writes;
  std::vector<Device> devices;
  for (const auto& [file, each] : wanted) {
    writes.push_back(each->range);
    if (!each->device.is_host() && std::ranges::count(devices, each->device) == 0) {
      devices.push_back(each->device);
    }
  }
  for (const Task& earlier : conflicts({}, std::move(writes))) earlier.settle();
  for (const Stream& stream : streams) stream.synchronize();

  std::size_t threads = std::clamp(usable_cores(), fewest_threads, most_threads);
  const std::size_t read_bytes = devices.empty() ? host_read_bytes : upload_read_bytes;
  // Twice what the threads hold, so that uploads overlap with reads.
  const std::size_t budget = std::min(memory_budget.value_or(SIZE_MAX), 2 * threads * read_bytes);
  std::vector<Read> reads = plan_reads(wanted, std::min(read_bytes, budget / threads));
  find_cached(reads);

  std::size_t block_bytes = 0;
  for (const Read& read : reads) block_bytes = std::max(block_bytes, read.end - read.begin);
  // A huge page is one segment for the disk, where small ones would split each read in two.
  if (block_bytes == host_read_bytes && budget >= threads * huge_page_bytes)
    block_bytes = huge_page_bytes;
  block_bytes = Pool::charge(block_bytes);
  threads = std::min({threads, reads.size(), std::max<std::size_t>(budget / block_bytes, 1)});
  Reader(std::move(reads), std::move(devices), block_bytes, std::max(budget, block_bytes))
      .run(threads);
}

}  // namespace headrace
