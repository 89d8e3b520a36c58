#pragma once

#include <chrono>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "comm/channel/host_channel.h"

namespace headrace {

// Patience for a call on a device. It also stops at what the host channel knows: a dead rank,
// another's failure, or what became of the call's announcement.
class Vigilance final : public Caller {
 public:
  Vigilance(HostChannel& host, const Request& request,
            std::optional<std::chrono::nanoseconds> timeout, Task announced = {})
      : host_(host), patience_(host.health, request, timeout), announced_(std::move(announced)) {
    if (request.is_message()) suspects_ = {request.peer};
  }

  void keep_waiting(std::chrono::nanoseconds waited, std::span<const int> /*absent*/) override {
    host_.check();
    // The announcement has the same timeout, and can name the ranks that are absent.
    const bool is_announced = announced_.wait_for({});
    patience_.check(is_announced ? waited : waited - head_start, suspects_);
    if (is_announced) patience_.notify(waited, suspects_, device_is_late);
  }
  [[nodiscard]] std::chrono::nanoseconds timeout() const override { return patience_.timeout(); }
  [[nodiscard]] std::string describe() const override { return patience_.describe(); }

 private:
  static constexpr std::chrono::seconds head_start{5};
  static constexpr std::string_view device_is_late =
      "The ranks have all made this call, but a device has not reached or finished it.";

  HostChannel& host_;
  Patience patience_;
  Task announced_;
  std::vector<int> suspects_;
};

}  // namespace headrace
