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
class Mail {
 public:
  explicit Mail(const Company& company);

  void send(const Call& call);
  void receive(Call& call);

 private:
  // Our ends of the pipes to and from one rank. One thread uses an end for a whole message.
  struct Ends {
    std::atomic<bool> sending = false;
    std::atomic<bool> receiving = false;
    std::multimap<std::int64_t, std::vector<std::byte>> early;  // by tag, oldest first
    std::atomic<std::uint64_t> early_arrivals = 0;
  };
  class Turn;

  // Takes what has come from one rank, up to the message that `call` wants; false if that has not.
  bool collect(int from, const Call& call);
  // Both block until all of `side` has passed.
  void push(int to, const Side& side, Caller& caller);
  void pull(int from, const Side& side, Caller& caller);

  [[nodiscard]] Bell& doorbell(int rank) const { return segment_.seat(rank).doorbell; }
  [[nodiscard]] Ends& ends(int rank) { return ends_[static_cast<std::size_t>(rank)]; }
  [[nodiscard]] bool has_bytes(int from) const;

  const Company& company_;
  const Segment& segment_;
  std::vector<Ends> ends_;
};

}  // namespace headrace::shm
