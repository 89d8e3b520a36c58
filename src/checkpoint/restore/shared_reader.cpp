#include "checkpoint/restore/shared_reader.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <map>
#include <mutex>
#include <utility>

#include "base/errors.h"
#include "checkpoint/coordinator/serialization.h"
#include "checkpoint/restore/coalesced_read.h"
#include "checkpoint/restore/share_plan.h"
#include "trace/timeline.h"

namespace headrace {
namespace {

// Each read is one message, which is short where it can stay in the processor's cache.
constexpr std::size_t shared_memory_read_bytes = 4 << 20;
constexpr std::size_t network_read_bytes = 16 << 20;
// A rank keeps this many reads in flight, and places this many received ones at a time.
constexpr std::size_t reading_lanes = 4;
constexpr std::size_t remote_reading_lanes = 12;
constexpr std::size_t receiving_lanes = 4;

// The chunks that a rank wants and does not have in its page cache, by file and offset.
using WantedChunks = std::map<std::pair<std::size_t, std::uint64_t>, CoalescedRead>;

using Clock = std::chrono::steady_clock;

struct Throughput {
  std::atomic<std::uint64_t> bytes = 0;
  std::atomic<double> seconds = 0;

  void add(std::uint64_t count, Clock::time_point start) {
    seconds += std::chrono::duration<double>(Clock::now() - start).count();
    bytes += count;
  }
  [[nodiscard]] double seconds_per_byte() const { return seconds / static_cast<double>(bytes); }
};

// Carries out one rank's part of a plan. In each round, a rank sends its read to the next rank,
// then to the one after, and so on, while it receives from the ranks before it in the same way. So
// all links are busy at once, and the memory does not grow with the number of ranks.
class Exchange {
 public:
  Exchange(CheckpointSource& source, Coordinator& coordinator, const std::string& call,
           const WantedChunks& wanted, std::span<const Device> devices)
      : source_(source),
        coordinator_(coordinator),
        call_(call),
        wanted_(wanted),
        devices_(devices) {}
  Exchange(const Exchange&) = delete;
  Exchange& operator=(const Exchange&) = delete;
  ~Exchange() { settle(); }

  // Throws a failure that all ranks share, and returns one that only this rank knows of. Adds the
  // chunks that it has placed to `placed`.
  std::exception_ptr run(const SharePlan& plan, std::size_t budget, ChunkSet& placed) {
    const int rank = coordinator_.rank();
    const auto rounds = rounds_of(plan, source_.manifest().files, rank, coordinator_.size());
    record_failure([&] { prepare(rounds, budget); });
    for (std::size_t round = 0; round < readers_.size(); ++round) start_read(round);
    for (std::size_t round = 0; round < rounds.size(); ++round) {
      if (round < own_.size() && !readers_.empty()) reader_of(round).last.settle();
      // A rank that has failed has nothing to send, so the others must hear of it first.
      if (!coordinator_.check_all(call_, failure(), wants_to_go_on(round))) break;
      send_and_receive(round, rounds[round]);
      for (const SharedRead& read : rounds[round]) {
        const auto& [file, begin, end] = read.range;
        const std::uint64_t chunk = source_.manifest().files[file].chunk_bytes;
        for (auto at = begin; is_for(read, rank) && at < end; at += chunk) placed.emplace(file, at);
      }
      if (round + readers_.size() < own_.size()) start_read(round + readers_.size());
    }
    settle();
    return failure();
  }

 private:
  // A buffer, with the thread that reads into it and places what it holds.
  struct Lane {
    Block block;
    Stream stream{Device(), 0, "checkpoint reader"};
    Task last{};
  };

  void prepare(std::span<const std::vector<SharedRead>> rounds, std::size_t budget) {
    std::size_t block_bytes = 0;
    std::size_t received = 0;
    for (const std::vector<SharedRead>& round : rounds) {
      for (const SharedRead& read : round) {
        const auto& [file, begin, end] = read.range;
        block_bytes = std::max<std::size_t>(block_bytes, end - begin);
        if (read.reader == coordinator_.rank()) {
          own_.push_back(&read);
        } else {
          ++received;
          bytes_to_receive_ += end - begin;
        }
        if (!is_for(read, coordinator_.rank())) continue;
        if (!checksums_.contains(file)) checksums_.emplace(file, source_.checksums_of(file));
      }
    }
    if (block_bytes == 0) return;
    block_bytes = Pool::charge(block_bytes);
    const std::size_t affordable = std::max<std::size_t>(budget / block_bytes, 2);
    const bool is_remote = !own_.empty() && open(own_.front()->range.file)->is_remote();
    const std::size_t receiving = std::min({receiving_lanes, received, affordable / 2});
    const std::size_t reading = std::min(
        {is_remote ? remote_reading_lanes : reading_lanes, own_.size(), affordable - receiving});
    const auto pool = std::make_shared<Pool>((reading + receiving) * block_bytes);
    while (readers_.size() < reading) readers_.push_back({pool->acquire(block_bytes)});
    while (receivers_.size() < receiving) receivers_.push_back({pool->acquire(block_bytes)});
  }

  void send_and_receive(std::size_t round, std::span<const SharedRead> reads) {
    const int rank = coordinator_.rank();
    const int ranks = coordinator_.size();
    // For each distance between ranks, this has whether to send, and what to receive.
    std::map<int, std::pair<bool, const SharedRead*>> steps;
    for (const SharedRead& read : reads) {
      if (read.reader != rank) {
        steps[(rank - read.reader + ranks) % ranks].second = &read;
        continue;
      }
      for (const int to : *read.receivers)
        to == rank ? start_placing(read, reader_of(round))
                   : void(steps[(to - rank + ranks) % ranks].first = true);
    }
    for (const auto& [distance, step] : steps) {
      const auto& [sends, incoming] = step;
      Lane* const lane = incoming ? &receivers_[received_++ % receivers_.size()] : nullptr;
      if (lane) lane->last.settle();
      const auto began = Clock::now();
      coordinator_.send_receive(call_, sends ? bytes_of(*own_[round], reader_of(round)) : Tensor(),
                                (rank + distance) % ranks,
                                lane ? bytes_of(*incoming, *lane) : Tensor(),
                                (rank - distance + ranks) % ranks);
      if (!lane) continue;
      const std::uint64_t bytes = incoming->range.end - incoming->range.begin;
      bytes_to_receive_ -= bytes;
      network_.add(bytes, began);
      start_placing(*incoming, *lane);
    }
  }

  // Returns false if this rank would be done much sooner by reading the rest for itself, as it is
  // where a fast file system has a slow network beside it. Sharing ends once all ranks say so.
  [[nodiscard]] bool wants_to_go_on(std::size_t round) const {
    constexpr std::size_t trial_rounds = 2;
    constexpr double most_lost_seconds = 1;
    if (!coordinator_.uses_network() || !source_.reach().empty() || round < trial_rounds)
      return true;
    if (bytes_to_receive_ == 0) return false;
    if (network_.bytes == 0 || storage_.bytes == 0) return true;
    const double lost = network_.seconds_per_byte() - (2 * storage_.seconds_per_byte());
    return lost * static_cast<double>(bytes_to_receive_) < most_lost_seconds;
  }

  void start_read(std::size_t round) {
    record_failure([&] {
      const ChunkRange range = own_[round]->range;
      Lane& lane = reader_of(round);
      start(lane, [this, range, file = open(range.file), to = lane.block->data()] {
        const timeline::Span span("read", range.end - range.begin);
        const auto began = Clock::now();
        file->read(range.begin, range.end, to,
                   file->is_cached(range.begin, range.end) ? Io::buffered : Io::direct);
        storage_.add(range.end - range.begin, began);
      });
    });
  }

  void start_placing(const SharedRead& shared, Lane& lane) {
    start(lane, [this, range = shared.range, block = lane.block] {
      const auto& [file, begin, end] = range;
      CoalescedRead read{checksums_.at(file).get(), begin, end};
      const auto last = wanted_.lower_bound({file, end});
      for (auto chunk = wanted_.lower_bound({file, begin}); chunk != last; ++chunk)
        read.items.insert(read.items.end(), chunk->second.items.begin(), chunk->second.items.end());
      read.drop_repeated_items();
      std::vector<Task> uploads;
      record_failure([&] { place(read, block->data(), block, devices_, uploads); });
      for (const Task& upload : uploads) record_failure([&] { upload.wait(); });
    });
  }

  void start(Lane& lane, std::function<void()> job) {
    record_failure([&] {
      lane.last =
          submit(lane.stream, {.run = [this, job = std::move(job)] { record_failure(job); }});
    });
  }

  // A rank's reads come in the order of the files, so it keeps only the last one open.
  const std::shared_ptr<ChecksummedFile>& open(std::size_t file) {
    if (!open_ || &open_->record() != &source_.manifest().files[file]) open_ = source_.open(file);
    open_->check_size_and_header();
    return open_;
  }

  void record_failure(const std::function<void()>& job) {
    const auto failure = attempt(job);
    const std::scoped_lock lock(mutex_);
    if (!failure_) failure_ = failure;
  }

  std::exception_ptr failure() {
    const std::scoped_lock lock(mutex_);
    return failure_;
  }

  void settle() const {
    for (const Lane& lane : readers_) lane.last.settle();
    for (const Lane& lane : receivers_) lane.last.settle();
  }

  Lane& reader_of(std::size_t round) { return readers_[round % readers_.size()]; }

  static bool is_for(const SharedRead& read, int rank) {
    return std::ranges::binary_search(*read.receivers, rank);
  }

  static Tensor bytes_of(const SharedRead& read, const Lane& lane) {
    const auto bytes = static_cast<std::int64_t>(read.range.end - read.range.begin);
    return Tensor::over(lane.block->data(), DType::u8, {bytes}, {}, lane.block);
  }

  CheckpointSource& source_;
  Coordinator& coordinator_;
  const std::string& call_;
  const WantedChunks& wanted_;
  std::span<const Device> devices_;

  std::vector<const SharedRead*> own_;  // this rank's read in each round, while it has any
  std::map<std::size_t, std::unique_ptr<ChecksummedFile>> checksums_;
  std::shared_ptr<ChecksummedFile> open_;
  std::vector<Lane> readers_;
  std::vector<Lane> receivers_;
  std::size_t received_ = 0;
  std::uint64_t bytes_to_receive_ = 0;
  Throughput network_;
  Throughput storage_;
  std::mutex mutex_;
  std::exception_ptr failure_;
};

// Ranks meet in `check_all`, where those that want to read say yes. A failure of one rank alone is
// thrown only where the other ranks' next call is a `check_all` too, so that it reaches them.
class SharedReader {
 public:
  SharedReader(CheckpointSource& source, Coordinator& coordinator, const std::string& call,
               std::size_t budget)
      : source_(source), coordinator_(coordinator), call_(call), budget_(budget) {}

  void run(const std::function<void()>& work) {
    source_.read_shared = [this](const ItemsByFile& items, std::span<const Stream> streams) {
      return read(items, streams);
    };
    std::exception_ptr failure = attempt(work);
    source_.read_shared = nullptr;
    if (common_failure_) std::rethrow_exception(common_failure_);
    ChunkSet none;
    while (coordinator_.check_all(call_, failure)) failure = exchange({}, {}, none);
  }

 private:
  ChunkSet read(const ItemsByFile& items, std::span<const Stream> streams) {
    if (common_failure_) std::rethrow_exception(common_failure_);
    const WantedChunks wanted = find_wanted(items);
    std::vector<ReadRequest> requests;
    for (const auto& [file, of_file] : items) {
      for (std::size_t i = 0; !wanted.empty() && i < of_file.size(); ++i)
        requests.push_back({nullptr, &of_file[i]});
    }
    const std::vector<Device> devices = await_destinations(requests, streams);

    ChunkSet placed;
    std::exception_ptr failure;
    common_failure_ = attempt([&] {
      coordinator_.check_all(call_, {}, true);
      failure = exchange(wanted, devices, placed);
    });
    if (common_failure_ || failure)
      std::rethrow_exception(common_failure_ ? common_failure_ : failure);
    return placed;
  }

  WantedChunks find_wanted(const ItemsByFile& items) {
    WantedChunks wanted;
    for (const auto& [index, of_file] : items) {
      const auto file = source_.open(index);
      std::vector<ReadRequest> requests;
      requests.reserve(of_file.size());
      for (const ReadItem& item : of_file) requests.push_back({file.get(), &item});
      std::vector<CoalescedRead> chunks = plan_reads(requests, 0);
      if (!file->is_remote()) find_cached(chunks);
      for (CoalescedRead& chunk : chunks) {
        chunk.file = nullptr;
        if (!chunk.cached) wanted.emplace(std::pair(index, chunk.begin), std::move(chunk));
      }
    }
    return wanted;
  }

  std::exception_ptr exchange(const WantedChunks& wanted, std::span<const Device> devices,
                              ChunkSet& placed) {
    const auto own_needs = [&] {
      const std::size_t best =
          coordinator_.uses_network() ? network_read_bytes : shared_memory_read_bytes;
      RankNeeds needs{.reach = source_.reach(),
                      .read_bytes = std::min(best, budget_ / reading_lanes)};
      for (const auto& [key, chunk] : wanted) {
        if (needs.ranges.empty() ||
            std::pair(needs.ranges.back().file, needs.ranges.back().end) != key)
          needs.ranges.push_back({key.first, chunk.begin});
        needs.ranges.back().end = chunk.end;
      }
      return wire::encode(needs);
    };
    const auto decide = [&](const std::vector<std::string>& messages) {
      std::vector<RankNeeds> needs;
      needs.reserve(messages.size());
      for (const std::string& each : messages) needs.push_back(wire::decode<RankNeeds>(each));
      return std::vector(needs.size(), wire::encode(plan_sharing(needs, source_)));
    };
    const auto plan =
        wire::decode<SharePlan>(coordinator_.gather_scatter(call_, own_needs, decide));
    return Exchange(source_, coordinator_, call_, wanted, devices).run(plan, budget_, placed);
  }

  CheckpointSource& source_;
  Coordinator& coordinator_;
  const std::string& call_;
  std::size_t budget_;
  std::exception_ptr common_failure_;  // Every rank has thrown it, so they do not meet again.
};

}  // namespace

void share_reads_during(const std::function<void()>& work, CheckpointSource& source,
                        Coordinator& coordinator, const std::string& call,
                        std::optional<std::size_t> memory_budget) {
  if (coordinator.size() == 1) return work();
  SharedReader(source, coordinator, call, memory_budget.value_or(SIZE_MAX)).run(work);
}

}  // namespace headrace
