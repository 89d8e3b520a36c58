// What the ranks of one simulated communicator share, and the kernels that they run.
#pragma once

#include <atomic>
#include <condition_variable>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <set>
#include <span>
#include <utility>
#include <vector>

namespace headrace::sim {

using Payload = std::vector<std::byte>;

// A send or a receive, with its bytes where they really are.
struct Transfer {
  bool sends;
  int peer;
  std::span<std::byte> bytes;
};

class World {
 public:
  // What ranks set up together before its first use: the way from one to another, or one of these.
  using Connection = std::pair<int, int>;
  static constexpr Connection membership{-1, 0};
  static constexpr Connection ring{-1, 1};

  // Otherwise all connections come with membership, as in a library that has no way to poll.
  static inline std::atomic<bool> connects_at_first_use = true;

  explicit World(int ranks) : size(ranks) {}

  const int size;

  // Records a rank's device, and returns whether another rank has the same one.
  bool add_device(int device);
  void ask_for(Connection connection, int rank);
  [[nodiscard]] bool has(Connection connection);
  void abort(int rank);

  // These two block a stream until the peers come with the same sizes, or this rank aborts. A rank
  // that has aborted still takes part, but with rubbish.

  // Gives what each rank brought, or nothing after an abort.
  std::optional<std::vector<Payload>> meet(int rank, std::span<const std::byte> brought);
  void exchange(int rank, std::span<const Transfer> transfers);

 private:
  using Lock = std::unique_lock<std::mutex>;

  struct Round {
    std::map<int, Payload> brought;
    int left = 0;
  };

  [[nodiscard]] Payload payload_of(int rank, std::span<const std::byte> bytes) const;
  // False after an abort.
  template <typename Ready>
  bool await(Lock& lock, int rank, const Ready& ready);

  std::mutex mutex_;
  std::condition_variable changed_;
  std::set<int> devices_;
  std::set<int> aborted_;
  std::map<Connection, std::set<int>> askers_;
  std::map<int, std::uint64_t> rounds_begun_;
  std::map<std::uint64_t, Round> rounds_;
  std::map<Connection, std::deque<Payload>> in_flight_;
};

}  // namespace headrace::sim
