// A background thread with a queue of jobs.
#pragma once

#include <chrono>
#include <condition_variable>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <thread>

namespace headrace {

// Runs jobs in order on its own thread. Jobs must not throw.
class Worker {
 public:
  explicit Worker(const char* name);
  Worker(const Worker&) = delete;
  Worker& operator=(const Worker&) = delete;
  // Lets the queued jobs finish. It waits for them, unless the caller is one of the library's
  // threads.
  ~Worker();

  void post(std::function<void()> job);
  // Posts a job that may start up to `longest_delay` late. A stream of such jobs then wakes the
  // thread by a timer, and costs the caller no system call.
  void post_lazily(std::function<void()> job);
  // Starts the lazily posted jobs now.
  void hurry();

  static constexpr std::chrono::microseconds longest_delay{250};

 private:
  // The queue is shared with the thread, which may outlive this object.
  struct Queue {
    std::mutex mutex;
    std::condition_variable changed;
    std::deque<std::function<void()>> jobs;
    bool closed = false;
    bool has_lazy_jobs = false;  // One was posted since the thread last began to wait.
    bool has_timer = false;      // The thread is waiting, and will wake by itself.

    void serve();
  };

  std::shared_ptr<Queue> queue_ = std::make_shared<Queue>();
  std::thread thread_;
};

}  // namespace headrace
