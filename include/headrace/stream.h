// Streams, the ordered queues on which ops run.
#pragma once

#include <memory>
#include <string>
#include <string_view>
#include <utility>

#include "headrace/backend.h"
#include "headrace/device.h"

namespace headrace {

struct StreamState;

// A stream is a queue of work on a device, or a thread on the host. This class is a cheap shared
// handle. Dropping the last handle neither cancels queued work nor waits for it.
class Stream {
 public:
  // Creates a stream. A lower priority is more urgent. The name, followed by a number, identifies
  // the stream in traces and reports.
  explicit Stream(Device device = {}, int priority = 0, std::string_view name = "stream");
  explicit Stream(std::shared_ptr<StreamState> state) noexcept : state_(std::move(state)) {}

  // Wraps a stream that a framework owns. Work submitted to it is on the vendor's queue when the
  // call returns, so whatever the framework queues next comes after that work.
  static Stream borrow(Device device, hr_stream handle);
  // Returns the host's null stream, which is given to the operations of a host program. An op on it
  // runs on the thread that submits it, or on the thread that ends its last dependency.
  static Stream here();

  [[nodiscard]] Device device() const noexcept;
  [[nodiscard]] hr_stream handle() const noexcept;
  // Returns a name such as "cuda:0 offload 3".
  [[nodiscard]] const std::string& name() const noexcept;

  // Blocks until all work queued so far has ended. That work's failures are reported by its tasks,
  // and not by this call.
  void synchronize() const;

  [[nodiscard]] const std::shared_ptr<StreamState>& state() const noexcept { return state_; }
  friend bool operator==(const Stream&, const Stream&) = default;

 private:
  std::shared_ptr<StreamState> state_;
};

}  // namespace headrace
