// This file applies timeouts and failure checks to a call on a device.
#pragma once

#include <chrono>
#include <functional>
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
  // If the call is in a log, `is_compared` says whether the other ranks are known to have made it.
  DeviceWait(HostChannel& host, const Request& request,
             std::optional<std::chrono::nanoseconds> timeout,
             std::function<bool()> is_compared = {})
      : host_(host),
        host_wait_(host.status, request, timeout),
        is_compared_(std::move(is_compared)) {
    if (request.is_message()) awaited_ = {request.peer};
  }

  void keep_waiting(std::chrono::nanoseconds waited, std::span<const int> /*absent*/) override {
    if (host_.device_log()->is_eager || waited >= next_store_poll_) {
      next_store_poll_ = waited + store_poll_period;
      host_.check();
    }
    // An unfinished comparison gets time to fail first. It has the same timeout, and its error can
    // name the absent ranks.
    const bool is_compared = !is_compared_ || is_compared_();
    host_wait_.check(is_compared ? waited : waited - comparison_grace, awaited_);
    if (is_compared) host_wait_.notify(waited, awaited_, device_is_late);
  }
  [[nodiscard]] std::chrono::nanoseconds timeout() const override { return host_wait_.timeout(); }
  [[nodiscard]] std::string describe() const override { return host_wait_.describe(); }

 private:
  static constexpr std::chrono::seconds comparison_grace{5};
  // Across machines, only a long wait asks whether another rank has failed, and then seldom.
  static constexpr std::chrono::seconds store_poll_period{1};
  static constexpr std::string_view device_is_late =
      "The ranks have all made this call, but a device has not reached or finished it.";

  HostChannel& host_;
  HostWait host_wait_;
  std::function<bool()> is_compared_;
  std::vector<int> awaited_;
  std::chrono::nanoseconds next_store_poll_ = store_poll_period;
};

}  // namespace headrace
