// This file declares the interface through which the ranks of a checkpoint coordinate.
#pragma once

#include <chrono>
#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "headrace/tensor.h"

namespace headrace {

// Exchanges control messages, and the bytes that a restore reads, among the ranks that share a
// checkpoint. `peers_in` in group.h makes one. All ranks make the same calls, from one thread at a
// time. Each call blocks, and throws a RankError if another rank is dead or does not arrive within
// `timeout`.
class Peers {
 public:
  using Timeout = std::chrono::nanoseconds;

  Peers() = default;
  Peers(const Peers&) = delete;
  Peers& operator=(const Peers&) = delete;
  virtual ~Peers() = default;

  [[nodiscard]] virtual int rank() const noexcept = 0;
  [[nodiscard]] virtual int size() const noexcept = 0;
  // Returns whether messages cross a network, where each costs so much that they should be long.
  [[nodiscard]] virtual bool uses_network() const noexcept = 0;

  // Returns the bitwise OR of all ranks' `bits`.
  virtual std::uint64_t any(std::uint64_t bits, Timeout timeout) = 0;
  // Returns every rank's message on rank 0, and an empty list on the other ranks.
  virtual std::vector<std::string> gather(const std::string& message, Timeout timeout) = 0;
  // Returns this rank's message. Rank 0 passes one for each rank, and the other ranks pass an empty
  // list.
  virtual std::string scatter(const std::vector<std::string>& messages, Timeout timeout) = 0;
  // Sends one host tensor while it receives another, and involves only those two ranks. It leaves
  // out a side whose tensor has no data.
  virtual void send_receive(const Tensor& sent, int to, const Tensor& received, int from,
                            Timeout timeout) = 0;

  // Returns an independent connection among the same ranks, for use by another thread.
  virtual std::unique_ptr<Peers> another() = 0;
};

}  // namespace headrace
