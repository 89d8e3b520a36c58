// This file follows the calls of one communicator until they have ended.
#pragma once

#include <chrono>
#include <condition_variable>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <vector>

#include "comm/channel/host_channel.h"

namespace headrace {

// Wakes every few milliseconds while a communicator has calls in flight, so that a call costs no
// wake-up of its own. It has the log compared when that is due, and checks on the oldest call that
// has not ended. Any failure ends the group. It must be owned by a shared_ptr.
class Watchdog : public std::enable_shared_from_this<Watchdog> {
 public:
  class Subject {
   public:
    // Throws if the call has failed or timed out. It is called until the call's task has ended.
    virtual void check_progress() = 0;

   protected:
    ~Subject() = default;
  };

  Watchdog(std::shared_ptr<HostChannel> host, std::shared_ptr<CallLog> log)
      : host_(std::move(host)), log_(std::move(log)) {}

  // The watchdog runs on this stream, behind whatever else is submitted there.
  const Stream stream{{}, 0, "watchdog"};

  // Starts the watchdog, unless it is running. Call it after each addition to the log.
  void start();
  void follow(std::shared_ptr<Subject> call, Task task);
  // Blocks until every call has ended and been compared, or the group has failed.
  void finish();

 private:
  struct Followed {
    std::shared_ptr<Subject> call;
    Task task;
  };

  void start_locked();
  void run();
  void check_calls();

  std::shared_ptr<HostChannel> host_;
  std::shared_ptr<CallLog> log_;
  std::deque<Followed> calls_;  // Only the watchdog's thread uses these.

  std::mutex mutex_;
  std::condition_variable finishing_;
  std::vector<Followed> new_calls_;
  Task running_;
  bool is_running_ = false;
  bool is_finishing_ = false;
};

}  // namespace headrace
