#pragma once

#include <cstdint>
#include <exception>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "headrace/peers.h"

namespace headrace {

// Keeps the ranks in step, so that a failure on one rank is thrown on all of them at the same call.
// Without peers, this process is the only rank. One thread may use it at a time.
class Coordinator {
 public:
  Coordinator() = default;
  // `advice` is added to the error when another rank does not make the same call. A coordinator
  // that works in the background has none, because the program cannot leave out its calls.
  Coordinator(std::unique_ptr<Peers> peers, Peers::Timeout timeout, std::string advice = {})
      : peers_(std::move(peers)), timeout_(timeout), advice_(std::move(advice)) {}

  [[nodiscard]] int rank() const noexcept { return peers_ ? peers_->rank() : 0; }
  [[nodiscard]] int size() const noexcept { return peers_ ? peers_->size() : 1; }
  [[nodiscard]] bool uses_network() const noexcept { return peers_ && peers_->uses_network(); }

  // Returns an independent coordinator of the same ranks, for work in the background. All ranks
  // call it together.
  Coordinator another() { return {peers_ ? peers_->another() : nullptr, timeout_}; }
  // From now on, the work that is passed to `run_all` and `gather_scatter` may take any time. The
  // timeout then ends only a wait for a rank that is dead, stopped or absent. All ranks call it.
  void allow_slow_work() noexcept { allows_slow_work_ = true; }

  // Returns whether any rank passes `yes`. Throws on all ranks if they make different calls, or if
  // any passes a failure. That rank rethrows its own failure, and the others throw an error that
  // names it. A damaged checkpoint is reported as damage on every rank, unless some rank has
  // another failure.
  bool check_all(const std::string& call, const std::exception_ptr& failure = {}, bool yes = false);
  // Does this rank's `work`, and passes its failure to `check_all`.
  void run_all(const std::string& call, const std::function<void()>& work);

  // Gathers each rank's `request` on rank 0, which computes one reply for each rank with `decide`.
  // Returns this rank's reply.
  using Decide = std::function<std::vector<std::string>(std::vector<std::string>)>;
  std::string gather_scatter(const std::string& call, const std::function<std::string()>& request,
                             const Decide& decide);

  // As Peers::send_receive.
  void send_receive(const std::string& call, const Tensor& sent, int to, const Tensor& received,
                    int from);

 private:
  [[noreturn]] void raise(const std::string& call, const std::exception_ptr& failure);
  // Runs `exchange`, and adds the call and the advice to any error from the peers.
  template <typename Exchange>
  auto with_context(const std::string& call, const Exchange& exchange);

  std::unique_ptr<Peers> peers_;
  Peers::Timeout timeout_{};
  std::string advice_;
  bool allows_slow_work_ = false;
};

}  // namespace headrace
