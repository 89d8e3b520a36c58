// This file defines the layout of the memory that a group's ranks share. The memory starts as
// zeros.
#pragma once

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>

#include "base/descriptor.h"
#include "comm/shm/futex_event.h"
#include "headrace/engine.h"

namespace headrace::shm {

// Data that different ranks write is this far apart, because processors fetch cache lines in pairs.
inline constexpr std::size_t cache_line_pair = 128;

// Holds the reason why the group has failed. The first rank to detect a failure writes it.
struct AbortRecord {
  enum State : std::uint8_t { none, being_written, published };

  std::atomic<State> state;
  std::uint32_t rank_count;
  std::array<std::int32_t, 64> ranks;
  std::array<char, 1024> message;
};

// Holds the state of the whole group, at the start of the segment.
struct Control {
  std::array<char, 32> name;
  std::uint64_t layout;
  alignas(cache_line_pair) FutexEvent collective_event;  // Ranks in a collective sleep on this.
  AbortRecord abort_record;
};

// Identifies one rank's process, and records whether the rank has left the group.
struct alignas(cache_line_pair) RankState {
  std::uint64_t process;
  std::atomic<bool> left;
  FutexEvent message_event;  // The rank's sends and receives sleep on this.
};

// Holds what one rank publishes in one round. A small payload shares a pair of cache lines with the
// round number, so both arrive together. A larger payload follows the struct.
struct alignas(cache_line_pair) Slot {
  std::atomic<std::uint64_t> round;
  CallSignature signature;
  std::uint64_t longest_share;
  alignas(32) std::array<std::byte, cache_line_pair - 32> small;

  [[nodiscard]] std::byte* payload(std::size_t bytes = SIZE_MAX) noexcept {
    return bytes <= small.size() ? small.data() : reinterpret_cast<std::byte*>(this + 1);
  }
};

// Holds the positions of the ring buffer from one rank to another. The data follows the struct.
struct RingBuffer {
  alignas(cache_line_pair) std::atomic<std::uint64_t> written;
  alignas(cache_line_pair) std::atomic<std::uint64_t> read;

  [[nodiscard]] std::byte* data() noexcept { return reinterpret_cast<std::byte*>(this + 1); }
};

// Maps the shared memory. It holds a Control, a RankState and two slots for each rank, and a
// RingBuffer for each sender and receiver, in that order.
class Segment {
 public:
  // Creates a segment, and registers this process as rank 0. It reserves all the memory, so that no
  // later access can fail.
  static std::unique_ptr<Segment> create(const std::string& name, int ranks);
  // Maps a segment, and registers this process as `rank`. It throws unless the segment's size,
  // layout version and stored name are the expected ones.
  static std::unique_ptr<Segment> join(Descriptor descriptor, const std::string& name, int rank,
                                       int ranks);
  Segment(const Segment&) = delete;
  Segment& operator=(const Segment&) = delete;
  ~Segment();

  const int rank;
  const int ranks;
  const std::size_t payload_bytes;  // This is the capacity of a Slot.
  const std::size_t ring_bytes;     // This is the capacity of a RingBuffer.

  [[nodiscard]] const Descriptor& descriptor() const noexcept { return descriptor_; }
  [[nodiscard]] Control& control() const noexcept { return at<Control>(0); }
  [[nodiscard]] RankState& rank_state(int of) const noexcept {
    return at<RankState>(sizeof(Control) + (index(of) * sizeof(RankState)));
  }
  // Returns a rank's slot for a round. Rounds alternate between two slots.
  [[nodiscard]] Slot& slot(int of, std::uint64_t round) const noexcept {
    return at<Slot>(slots_ + (((2 * index(of)) + (round % 2)) * (sizeof(Slot) + payload_bytes)));
  }
  [[nodiscard]] RingBuffer& ring_buffer(int from, int to) const noexcept {
    return at<RingBuffer>(ring_buffers_ + (((index(from) * index(ranks)) + index(to)) *
                                           (sizeof(RingBuffer) + ring_bytes)));
  }

  // Returns whether a rank's process has ended without leaving the group.
  [[nodiscard]] bool has_died(int other) const;

 private:
  Segment(Descriptor descriptor, int own_rank, int count);
  void map();
  void register_rank();

  static std::size_t index(int number) noexcept { return static_cast<std::size_t>(number); }
  template <typename T>
  [[nodiscard]] T& at(std::size_t offset) const noexcept {
    return *reinterpret_cast<T*>(memory_ + offset);
  }

  Descriptor descriptor_;
  std::size_t slots_;
  std::size_t ring_buffers_;
  std::size_t bytes_;
  std::byte* memory_ = nullptr;
};

}  // namespace headrace::shm
