#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <map>
#include <vector>

#include "comm/shm/shm_peers.h"

namespace headrace::shm {

// Messages between two ranks, through a pipe for each direction. One that arrives ahead of the tag
// that is wanted waits in the receiver's own memory. Thread-safe.
class ShmP2p {
 public:
  explicit ShmP2p(const ShmPeers& peers);

  void send(const Call& call);
  void receive(Call& call);

 private:
  // Our ends of the pipes to and from one rank. One thread uses an end for a whole message.
  struct Endpoints {
    std::atomic<bool> sending = false;
    std::atomic<bool> receiving = false;
    std::multimap<std::int64_t, std::vector<std::byte>> unexpected;  // by tag, oldest first
    std::atomic<std::uint64_t> unexpected_count = 0;
  };
  class EndpointGuard;

  // Takes what has come from one rank, up to the message that `call` wants; false if that has not.
  bool collect(int from, const Call& call);
  // Both block until all of `side` has passed.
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
