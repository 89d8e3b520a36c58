#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <thread>

namespace headrace {

// A thread that runs jobs in order. Jobs must not throw.
class Worker {
 public:
  explicit Worker(const char* name);
  Worker(const Worker&) = delete;
  Worker& operator=(const Worker&) = delete;
  // The queue still runs out. Blocks for that, unless a worker is the caller.
  ~Worker();

  void post(std::function<void()> job);

 private:
  // Shared with the thread, which may outlive this object.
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
