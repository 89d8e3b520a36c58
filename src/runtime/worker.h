// A background thread with a queue of jobs.
#pragma once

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

 private:
  // The queue is shared with the thread, which may outlive this object.
  struct Queue {
    std::mutex mutex;
    std::condition_variable changed;
    std::deque<std::function<void()>> jobs;
    bool closed = false;

    void serve();
  };

  std::shared_ptr<Queue> queue_ = std::make_shared<Queue>();
  std::thread thread_;
};

}  // namespace headrace
