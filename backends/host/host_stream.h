// The streams and events of the host back end.
#pragma once

#include <condition_variable>
#include <functional>
#include <memory>
#include <mutex>

#include "runtime/schedule_jitter.h"
#include "runtime/worker.h"

namespace headrace::host {

// A point in a stream that other threads can sleep on.
class Signal {
 public:
  void raise();
  [[nodiscard]] bool raised();
  void wait();

 private:
  std::mutex mutex_;
  std::condition_variable changed_;
  bool raised_ = false;
};

// A stream that is one worker thread, which runs its jobs in order.
class HostStream {
 public:
  explicit HostStream(int priority);

  void post(std::function<void()> job);

 private:
  // The delays are shared with queued jobs, which may outlive the stream.
  std::shared_ptr<ScheduleJitter> delays_ = ScheduleJitter::from_environment();
  Worker worker_{"hr-stream"};
};

}  // namespace headrace::host
