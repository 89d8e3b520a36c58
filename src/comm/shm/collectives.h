#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "comm/shm/shm_peers.h"
#include "simd/kernels.h"

namespace headrace::shm {

// Collectives go in rounds. In each, every rank fills its slot, meets the others, and reads theirs.
// A rank that has met the others in one round knows that they have finished reading the last, so
// two slots are enough, and it fills the next while they still read this one. Not thread-safe.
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

  // This rank's slot for the coming round, and anyone's for the round that has just met.
  [[nodiscard]] Slot& next() const noexcept { return segment_.slot(rank_, round_ + 1); }
  [[nodiscard]] Slot& current(int rank) const noexcept { return segment_.slot(rank, round_); }

  // The first meeting of a call also compares claims, and throws if they differ.
  void synchronize(const Call& call);
  void compare_signatures(const Call& call);

  // Reduces our input from `offset` on with what each other rank shows `at`, into `to` and any
  // `echo`.
  void combine(const Call& call, std::size_t offset, std::size_t bytes, std::size_t at,
               std::size_t payload_bytes, std::byte* to, std::byte* second_copy = nullptr);
  void copy_own_part(const Call& call, std::size_t in_offset, std::size_t out_offset,
                     std::size_t bytes) const;

  const ShmPeers& peers_;
  const Segment& segment_;
  const simd::Kernels& kernels_ = simd::kernels();
  const int rank_;
  const int ranks_;
  const std::size_t part_bytes_;  // of a slot, for each rank

  std::uint64_t round_ = 0;
  bool compared_ = false;
  bool bypass_cache_ = false;
  std::vector<const std::byte*> sources_;
};

}  // namespace headrace::shm
