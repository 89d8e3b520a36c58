// This file applies timeouts and failure checks to a call on a device.
#pragma once

#include <chrono>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "comm/channel/host_channel.h"

namespace headrace {

// Decides when to stop waiting for a call on a device. It throws on a timeout, or when the host
// channel reports a dead rank, a failed rank or a mismatched call.
class DeviceWait final : public CallContext {
 public:
  DeviceWait(HostChannel& host, const Request& request,
             std::optional<std::chrono::nanoseconds> timeout, Task announced = {})
      : host_(host), host_wait_(host.status, request, timeout), announced_(std::move(announced)) {
    if (request.is_message()) awaited_ = {request.peer};
  }

  void keep_waiting(std::chrono::nanoseconds waited, std::span<const int> /*absent*/) override {
    host_.check();
    // An unfinished announcement gets time to fail first. It has the same timeout, and its error
    // can name the absent ranks.
    const bool is_announced = announced_.wait_for({});
    host_wait_.check(is_announced ? waited : waited - announcement_grace, awaited_);
    if (is_announced) host_wait_.notify(waited, awaited_, device_is_late);
  }
  [[nodiscard]] std::chrono::nanoseconds timeout() const override { return host_wait_.timeout(); }
  [[nodiscard]] std::string describe() const override { return host_wait_.describe(); }

 private:
  static constexpr std::chrono::seconds announcement_grace{5};
  static constexpr std::string_view device_is_late =
      "The ranks have all made this call, but a device has not reached or finished it.";

  HostChannel& host_;
  HostWait host_wait_;
  Task announced_;
  std::vector<int> awaited_;
};

}  // namespace headrace
