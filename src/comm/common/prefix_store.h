#pragma once

#include <chrono>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "headrace/rendezvous.h"

namespace headrace {

// One group's corner of a rendezvous.
struct PrefixStore {
  std::shared_ptr<Rendezvous> rendezvous;
  std::vector<int> ranks;  // the group's, as the rendezvous numbers them
  std::string prefix;

  void post(const std::string& key, const std::string& value) const {
    rendezvous->post(prefix + key, value);
  }
  [[nodiscard]] std::optional<std::string> read(const std::string& key) const {
    return rendezvous->read(prefix + key);
  }
};

// Asks `done` at growing intervals; false if the time runs out first.
bool poll_until(std::chrono::nanoseconds timeout, const std::function<bool()>& done);

// "1.5 s", for messages.
std::string in_seconds(std::chrono::nanoseconds time);

}  // namespace headrace
