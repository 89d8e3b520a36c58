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

// A rendezvous with no server: a post is sent to every rank, and each keeps the latest values.
// Posts may be on their way at any time, so it must live until `all_have_left`.
class Store final : public Rendezvous {
 public:
  // Only starts to duplicate `comm`. Nothing else may be used until `all_have_come`.
  explicit Store(MPI_Comm comm);

  [[nodiscard]] int rank() const noexcept { return rank_; }
  [[nodiscard]] int size() const noexcept { return size_; }

  void post(const std::string& key, const std::string& value) override;
  std::optional<std::string> read(const std::string& key) override;
  std::unique_ptr<Engine> network(std::span<const int> ranks, const std::string& name) override;

  // These two are polled, and take no Access: the second is for MPI_Finalize itself.
  bool all_have_joined();
  bool all_have_left();
  // The ranks for which `all_have_left` waits, if it can tell.
  [[nodiscard]] std::vector<int> remaining_ranks() const;

 private:
  struct Outgoing {
    std::string message;
    std::vector<MPI_Request> requests{};
  };

  void send(const std::string& key, const std::string& value);
  // Takes in what has arrived, and lets go of what has been sent.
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
