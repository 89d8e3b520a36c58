// This file gives a group its part of the rendezvous store, and helps to poll it.
#pragma once

#include <chrono>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "headrace/rendezvous.h"

namespace headrace {

// Gives one group its own keys in a rendezvous, by adding a prefix to them.
struct PrefixStore {
  std::shared_ptr<Rendezvous> rendezvous;
  std::vector<int> ranks;  // These are the group's ranks, as the rendezvous numbers them.
  std::string prefix;

  void post(const std::string& key, const std::string& value) const {
    rendezvous->post(prefix + key, value);
  }
  [[nodiscard]] std::optional<std::string> read(const std::string& key) const {
    return rendezvous->read(prefix + key);
  }
};

// Calls `done` at growing intervals until it returns true. It returns false if the time runs out
// first.
bool poll_until(std::chrono::nanoseconds timeout, const std::function<bool()>& done);

// Formats a duration for a message, as in "1.5 s".
std::string in_seconds(std::chrono::nanoseconds time);

}  // namespace headrace
