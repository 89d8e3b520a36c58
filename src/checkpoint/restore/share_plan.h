// Decides which rank reads each range that several ranks need, or that only another rank can read.
// It reads nothing and sends nothing.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <tuple>
#include <vector>

#include "checkpoint/restore/checkpoint_source.h"

namespace headrace {

// Whole chunks of a file. Offsets count from the start of its data.
struct ChunkRange {
  std::size_t file = 0;  // its index in the manifest
  std::uint64_t begin = 0;
  std::uint64_t end = 0;
};

// What one rank tells rank 0.
struct RankNeeds {
  std::vector<ChunkRange> ranges{};  // These neither overlap nor touch.
  std::vector<Reach> reach{};        // as CheckpointSource::reach gives it
  std::uint64_t read_bytes = 0;      // the longest read that its memory allows

  static auto fields(auto& self) { return std::tie(self.ranges, self.reach, self.read_bytes); }
};

// What rank 0 tells every rank. A range that it leaves out is read by the one rank that needs it.
struct SharePlan {
  struct Segment {
    ChunkRange range;
    std::size_t readers = 0;    // the index of the set of ranks that may read it
    std::size_t receivers = 0;  // the index of the set of ranks that need it
  };

  std::vector<Segment> segments{};
  std::vector<std::vector<int>> rank_sets{};  // Each is sorted.
  std::uint64_t read_bytes = 0;

  static auto fields(auto& self) {
    return std::tie(self.segments, self.rank_sets, self.read_bytes);
  }
};

// Takes the needs of every rank, in order. A range's readers are the ranks with the best reach to
// its file, and of those the ones that need it, if any do. A file that no rank can read is damage.
SharePlan plan_sharing(std::span<const RankNeeds> needs, const CheckpointSource& source);

// One read, which the reader sends to the receivers other than itself.
struct SharedRead {
  ChunkRange range;
  int reader = 0;
  const std::vector<int>* receivers = nullptr;  // This points into the plan.
};

// Cuts the segments into reads, and gives each to the reader that has fewest so far. Round i has
// the i-th read of every rank. Returns all rounds, each with only the reads that involve `rank`.
std::vector<std::vector<SharedRead>> rounds_of(const SharePlan& plan,
                                               std::span<const FileRecord> files, int rank,
                                               int ranks);

}  // namespace headrace
