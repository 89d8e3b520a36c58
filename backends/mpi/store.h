// The key-value store through which ranks form a group over MPI.
#pragma once

#include <mpi.h>

#include <chrono>
#include <list>
#include <map>
#include <mutex>
#include <string>
#include <vector>

#include "headrace/rendezvous.h"

namespace headrace::mpi {

// A rendezvous with no server. Each post is sent to every rank, and each rank keeps the latest
// values. Posts may be in flight at any time, so the store must live until `all_have_left` returns
// true.
class Store final : public Rendezvous {
 public:
  // Starts to duplicate `comm`. Use nothing else until `all_have_joined` returns true.
  explicit Store(MPI_Comm comm);

  [[nodiscard]] int rank() const noexcept { return rank_; }
  [[nodiscard]] int size() const noexcept { return size_; }

  void post(const std::string& key, const std::string& value) override;
  std::optional<std::string> read(const std::string& key) override;
  std::unique_ptr<Engine> network(std::span<const int> ranks, const std::string& name) override;

  // Poll these two until they return true. They take no FinalizeGuard, since the second runs inside
  // MPI_Finalize.
  bool all_have_joined();
  bool all_have_left();
  // Returns the ranks that `all_have_left` is waiting for, or none if they are not known.
  [[nodiscard]] std::vector<int> remaining_ranks() const;

 private:
  struct Outgoing {
    std::string message;
    std::vector<MPI_Request> requests{};
  };

  void send(const std::string& key, const std::string& value);
  // Receives the posts that have arrived, and frees those that have been sent.
  void make_progress();

  int rank_ = 0;
  int size_ = 0;
  MPI_Comm comm_ = MPI_COMM_NULL;
  MPI_Request duplication_ = MPI_REQUEST_NULL;

  std::mutex mutex_;
  std::list<Outgoing> outgoing_;
  std::map<std::string, std::string> values_;
};

}  // namespace headrace::mpi
