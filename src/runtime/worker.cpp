#include "runtime/worker.h"

#include <utility>

#include "base/process.h"

namespace headrace {

Worker::Worker(const char* name)
    : thread_(start_thread(name, [queue = queue_] { queue->serve(); })) {}

Worker::~Worker() {
  {
    const std::scoped_lock lock(queue_->mutex);
    queue_->closed = true;
  }
  queue_->changed.notify_one();
  finish_thread(thread_);
}

void Worker::post(std::function<void()> job) {
  const auto queue = queue_;  // The job may destroy this worker before the notification.
  {
    const std::scoped_lock lock(queue->mutex);
    queue->jobs.push_back(std::move(job));
  }
  queue->changed.notify_one();
}

void Worker::Queue::serve() {
  for (;;) {
    std::unique_lock lock(mutex);
    changed.wait(lock, [this] { return closed || !jobs.empty(); });
    if (jobs.empty()) return;
    const auto job = std::move(jobs.front());
    jobs.pop_front();
    lock.unlock();
    job();
  }
}

}  // namespace headrace
