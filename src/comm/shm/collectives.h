// This file has the collective algorithms of the shared-memory engine.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "comm/shm/shm_peers.h"
#include "simd/kernels.h"

namespace headrace::shm {

// Runs collectives over a shared segment, in rounds. In a round, every rank fills its slot,
// synchronizes with the other ranks, and reads their slots. Once a rank has synchronized, all ranks
// have finished reading the previous round. Two slots for each rank are therefore enough: it fills
// one while the others still read the other. This class is not thread-safe.
class Collectives {
 public:
  explicit Collectives(const ShmPeers& peers);

  void run(const Call& call);

 private:
  void reduce_at_once(const Call& call);
  void reduce_in_parts(const Call& call);
  void collect_and_fill(const Call& call, std::size_t out_offset, std::size_t in_offset,
                        std::size_t part, std::byte* place) const;
  void reduce_own_part(const Call& call, std::size_t offset, std::size_t bytes, std::size_t at);
  void reduce_scatter(const Call& call);
  void broadcast(const Call& call);
  void all_gather(const Call& call);
  void exchange(const Call& call);

  // `next` is this rank's slot for the coming round. `current` is a rank's slot for the round that
  // has just synchronized.
  [[nodiscard]] Slot& next() const noexcept { return segment_.slot(rank_, round_ + 1); }
  [[nodiscard]] Slot& current(int rank) const noexcept { return segment_.slot(rank, round_); }

  // Publishes this rank's slot, and waits for all other ranks. The first round of a call also
  // compares the call signatures, and throws if they differ.
  void synchronize(const Call& call);
  void compare_signatures(const Call& call);

  // Reduces this rank's input from `offset` on with the other ranks' payloads from `at` on. It
  // writes the result to `to`, and to `second_copy` unless that is null.
  void combine(const Call& call, std::size_t offset, std::size_t bytes, std::size_t at,
               std::size_t payload_bytes, std::byte* to, std::byte* second_copy = nullptr);
  void copy_own_part(const Call& call, std::size_t in_offset, std::size_t out_offset,
                     std::size_t bytes) const;

  const ShmPeers& peers_;
  const Segment& segment_;
  const simd::Kernels& kernels_ = simd::kernels();
  const int rank_;
  const int ranks_;
  const std::size_t part_bytes_;  // This much of a slot is meant for each rank.

  std::uint64_t round_ = 0;
  bool compared_ = false;
  bool bypass_cache_ = false;
  std::vector<const std::byte*> sources_;
};

}  // namespace headrace::shm
