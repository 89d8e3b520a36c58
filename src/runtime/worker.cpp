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

void Worker::post_lazily(std::function<void()> job) {
  const auto queue = queue_;
  std::unique_lock lock(queue->mutex);
  queue->jobs.push_back(std::move(job));
  queue->has_lazy_jobs = true;
  if (queue->has_timer) return;
  lock.unlock();
  queue->changed.notify_one();
}

void Worker::hurry() { queue_->changed.notify_one(); }

void Worker::Queue::serve() {
  for (;;) {
    std::unique_lock lock(mutex);
    const auto has_work = [this] { return closed || !jobs.empty(); };
    if (!has_work() && std::exchange(has_lazy_jobs, false)) {
      has_timer = true;
      changed.wait_for(lock, longest_delay, has_work);
      has_timer = false;
    }
    changed.wait(lock, has_work);
    if (jobs.empty()) return;
    const auto job = std::move(jobs.front());
    jobs.pop_front();
    lock.unlock();
    job();
  }
}

}  // namespace headrace
