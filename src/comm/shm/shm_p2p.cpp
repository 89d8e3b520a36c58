#include "comm/shm/shm_p2p.h"

#include <algorithm>

#include "base/errors.h"
#include "comm/shm/buffer_list.h"

namespace headrace::shm {
namespace {

struct FrameHeader {
  std::int64_t tag = 0;
  std::uint64_t bytes = 0;
};

// Presents one buffer as a Side.
struct SingleBuffer {
  SingleBuffer(void* data, std::size_t bytes) : piece{static_cast<std::byte*>(data), bytes} {}
  [[nodiscard]] Side side() const { return {{&piece, 1}, piece.bytes}; }
  Piece piece;
};

// Returns how many bytes may be copied at `position`. A ring buffer is used in quarters, so that
// the sender and the receiver can copy at the same time.
std::size_t stride(std::uint64_t position, std::size_t ring_bytes) {
  return (ring_bytes / 4) - (position % (ring_bytes / 4));
}

}  // namespace

// Releases an endpoint at the end of a scope, and wakes the threads of this rank that wait for it.
class ShmP2p::EndpointGuard {
 public:
  EndpointGuard(std::atomic<bool>& taken, FutexEvent& message_event) noexcept
      : taken_(taken), message_event_(message_event) {}
  EndpointGuard(const EndpointGuard&) = delete;
  EndpointGuard& operator=(const EndpointGuard&) = delete;
  ~EndpointGuard() {
    taken_ = false;
    attempt([this] { message_event_.notify(); });  // If this fails, sleepers soon time out.
  }

 private:
  std::atomic<bool>& taken_;
  FutexEvent& message_event_;
};

ShmP2p::ShmP2p(const ShmPeers& peers)
    : peers_(peers),
      segment_(peers.segment()),
      endpoints_(static_cast<std::size_t>(segment_.ranks)) {}

void ShmP2p::send(const Call& call) {
  std::atomic<bool>& sending = endpoints(call.peer).sending;
  peers_.await(
      message_event(segment_.rank), *call.context, [&] { return !sending.exchange(true); },
      [&] { return ShmPeers::Awaited{{call.peer}}; });
  const EndpointGuard guard(sending, message_event(segment_.rank));
  FrameHeader header{call.tag, call.in.bytes};
  push(call.peer, SingleBuffer(&header, sizeof header).side(), *call.context);
  push(call.peer, call.in, *call.context);
}

void ShmP2p::receive(Call& call) {
  ShmPeers::Awaited senders{.any_will_do = true};
  for (int rank = 0; rank < segment_.ranks; ++rank) {
    if (rank == call.peer || (call.peer == any_rank && rank != segment_.rank))
      senders.ranks.push_back(rank);
  }
  // This records each sender's `unexpected_count` as of the last search of its messages.
  std::vector<std::uint64_t> seen(endpoints_.size());
  const auto try_receive_from = [&](int from) {
    Endpoints& end = endpoints(from);
    std::uint64_t& looked = seen[static_cast<std::size_t>(from)];
    if ((end.unexpected_count == looked && !has_bytes(from)) || end.receiving.exchange(true))
      return false;
    const EndpointGuard guard(end.receiving, message_event(segment_.rank));
    const bool found = collect(from, call);
    looked = end.unexpected_count;
    if (found) call.peer = from;
    return found;
  };
  peers_.await(
      message_event(segment_.rank), *call.context,
      [&] { return std::ranges::any_of(senders.ranks, try_receive_from); },
      [&] {
        // Another thread of this rank may still be reading what a sender wrote before it left or
        // died.
        const auto is_busy = [&](int from) { return endpoints(from).receiving.load(); };
        senders.still_arriving = std::ranges::any_of(senders.ranks, is_busy);
        return senders;
      });
}

bool ShmP2p::has_bytes(int from) const {
  const RingBuffer& ring_buffer = segment_.ring_buffer(from, segment_.rank);
  return ring_buffer.written.load(std::memory_order_acquire) !=
         ring_buffer.read.load(std::memory_order_relaxed);
}

bool ShmP2p::collect(int from, const Call& call) {
  const auto check_size = [&](std::size_t bytes) {
    if (bytes == call.out.bytes) return;
    throw peers_.members().rank_error({&from, 1},
                                      text("sent ", bytes, " bytes to ", call.context->describe()));
  };
  Endpoints& end = endpoints(from);
  if (const auto oldest = end.unexpected.lower_bound(call.tag);
      oldest != end.unexpected.end() && oldest->first == call.tag) {
    check_size(oldest->second.size());
    write(call.out, 0, call.out.bytes, oldest->second.data());
    end.unexpected.erase(oldest);
    return true;
  }
  while (has_bytes(from)) {
    FrameHeader header;
    pull(from, SingleBuffer(&header, sizeof header).side(), *call.context);
    if (header.tag == call.tag) {
      check_size(header.bytes);
      pull(from, call.out, *call.context);
      return true;
    }
    std::vector<std::byte> content(header.bytes);
    pull(from, SingleBuffer(content.data(), content.size()).side(), *call.context);
    end.unexpected.emplace(header.tag, std::move(content));
    ++end.unexpected_count;
  }
  return false;
}

void ShmP2p::push(int to, const Side& side, CallContext& context) {
  RingBuffer& ring_buffer = segment_.ring_buffer(segment_.rank, to);
  const std::size_t ring = segment_.ring_bytes;
  std::uint64_t position = ring_buffer.written.load(std::memory_order_relaxed);
  for (std::size_t done = 0; done < side.bytes;) {
    const std::size_t bytes = std::min(side.bytes - done, stride(position, ring));
    peers_.await(
        message_event(segment_.rank), context,
        [&] { return position + bytes <= ring_buffer.read.load(std::memory_order_acquire) + ring; },
        [&] { return ShmPeers::Awaited{{to}}; });
    read(side, done, bytes, ring_buffer.data() + (position % ring));
    ring_buffer.written.store(position += bytes, std::memory_order_release);
    message_event(to).notify();
    done += bytes;
  }
}

void ShmP2p::pull(int from, const Side& side, CallContext& context) {
  RingBuffer& ring_buffer = segment_.ring_buffer(from, segment_.rank);
  const std::size_t ring = segment_.ring_bytes;
  std::uint64_t position = ring_buffer.read.load(std::memory_order_relaxed);
  for (std::size_t done = 0; done < side.bytes;) {
    const std::size_t bytes = std::min(side.bytes - done, stride(position, ring));
    peers_.await(
        message_event(segment_.rank), context,
        [&] { return position + bytes <= ring_buffer.written.load(std::memory_order_acquire); },
        [&] { return ShmPeers::Awaited{{from}}; });
    write(side, done, bytes, ring_buffer.data() + (position % ring));
    ring_buffer.read.store(position += bytes, std::memory_order_release);
    message_event(from).notify();
    done += bytes;
  }
}

}  // namespace headrace::shm
