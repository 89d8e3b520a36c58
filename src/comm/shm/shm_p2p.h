// This file has the point-to-point messages of the shared-memory engine.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <map>
#include <vector>

#include "comm/shm/shm_peers.h"

namespace headrace::shm {

// Sends and receives messages through one ring buffer for each sender and receiver. A message that
// arrives before the one with the wanted tag is set aside in the receiver's private memory. This
// class is thread-safe.
class ShmP2p {
 public:
  explicit ShmP2p(const ShmPeers& peers);

  void send(const Call& call);
  void receive(Call& call);

 private:
  // Holds this rank's ends of the ring buffers to and from one peer. A thread holds an end for a
  // whole message.
  struct Endpoints {
    std::atomic<bool> sending = false;
    std::atomic<bool> receiving = false;
    // These are the messages that were set aside, by tag and oldest first.
    std::multimap<std::int64_t, std::vector<std::byte>> unexpected;
    std::atomic<std::uint64_t> unexpected_count = 0;
  };
  class EndpointGuard;

  // Reads the messages from one rank, up to the one that `call` wants. It returns false if that has
  // not arrived.
  bool collect(int from, const Call& call);
  // These write and read a ring buffer. Both block until all of `side` has been copied.
  void push(int to, const Side& side, CallContext& context);
  void pull(int from, const Side& side, CallContext& context);

  [[nodiscard]] FutexEvent& message_event(int rank) const {
    return segment_.rank_state(rank).message_event;
  }
  [[nodiscard]] Endpoints& endpoints(int rank) {
    return endpoints_[static_cast<std::size_t>(rank)];
  }
  [[nodiscard]] bool has_bytes(int from) const;

  const ShmPeers& peers_;
  const Segment& segment_;
  std::vector<Endpoints> endpoints_;
};

}  // namespace headrace::shm
