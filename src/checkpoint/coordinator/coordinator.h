#pragma once

#include <cstdint>
#include <exception>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "headrace/peers.h"

namespace headrace {

// Keeps the ranks in step: whatever fails on one is thrown on all, at the same call. With no peers,
// this process is the whole council. For one thread at a time.
class Coordinator {
 public:
  Coordinator() = default;
  // `advice` is added to the error when another rank does not make the same call. A council
  // that works in the background has none, since the program cannot leave out its calls.
  Coordinator(std::unique_ptr<Peers> peers, Peers::Timeout timeout, std::string advice = {})
      : peers_(std::move(peers)), timeout_(timeout), advice_(std::move(advice)) {}

  [[nodiscard]] int rank() const noexcept { return peers_ ? peers_->rank() : 0; }
  [[nodiscard]] int size() const noexcept { return peers_ ? peers_->size() : 1; }

  // Gives whether any rank says `yes`. Throws if they make different calls, or any has a failure:
  // its own on that rank, and elsewhere one that names it. Damage stays damage, unless there is
  // worse.
  bool agree(const std::string& call, const std::exception_ptr& failure = {}, bool yes = false);

  // Rank 0 reads what every rank has to `say`, and answers each.
  using Decide = std::function<std::vector<std::string>(std::vector<std::string>)>;
  std::string consult(const std::string& call, const std::function<std::string()>& say,
                      const Decide& decide);

 private:
  [[noreturn]] void raise(const std::string& call, const std::exception_ptr& failure);
  // Adds the call and the advice to what the peers throw.
  template <typename Talk>
  auto explained(const std::string& call, const Talk& talk);

  std::unique_ptr<Peers> peers_;
  Peers::Timeout timeout_{};
  std::string advice_;
};

}  // namespace headrace
