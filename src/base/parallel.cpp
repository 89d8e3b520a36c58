#include "base/parallel.h"

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <memory>
#include <mutex>

#include "base/errors.h"
#include "base/process.h"

namespace headrace {
namespace {

struct ParallelJob {
  // A helper may see the job after it has ended, but then claims no index, and so never calls this.
  const std::function<void(std::size_t)>& work;
  const std::size_t count;
  std::atomic<std::size_t> claimed = 0;
  std::atomic<std::size_t> finished = 0;

  // Does one part of the job. Returns false if none was left.
  bool take_one() {
    const std::size_t index = claimed++;
    if (index >= count) return false;
    work(index);
    if (++finished == count) finished.notify_one();
    return true;
  }

  void take_part() {
    while (take_one()) {
    }
  }
};

// Helpers serve the newest job. The caller of an older one finishes it with those that it has.
class Helpers {
 public:
  void offer(std::shared_ptr<ParallelJob> job, unsigned wanted) {
    {
      const std::scoped_lock lock(mutex_);
      // If a thread cannot start, the others do its share.
      while (started_ < wanted &&
             !attempt([&] { start_thread("hr-copy", [this] { serve(); }).detach(); })) {
        ++started_;
      }
      job_ = std::move(job);
      places_ = wanted;
    }
    for (unsigned i = 0; i < wanted; ++i) offered_.notify_one();
  }

  void withdraw(const ParallelJob& job) {
    const std::scoped_lock lock(mutex_);
    if (job_.get() == &job) places_ = 0;
  }

  // Returns the job that wants help, or null. The caller takes no helper's place, since it may
  // leave before the end.
  std::shared_ptr<ParallelJob> open_job() {
    const std::scoped_lock lock(mutex_);
    return job_ && job_->claimed < job_->count ? job_ : nullptr;
  }

 private:
  [[noreturn]] void serve() {
    const auto is_wanted = [this] { return places_ > 0; };
    for (;;) {
      spin_until(is_wanted);  // Jobs often come in a row, and waking takes as long as a short one.
      std::unique_lock lock(mutex_);
      offered_.wait(lock, is_wanted);
      --places_;
      const std::shared_ptr<ParallelJob> job = job_;
      lock.unlock();
      job->take_part();
    }
  }

  std::mutex mutex_;
  std::condition_variable offered_;
  std::shared_ptr<ParallelJob> job_;
  std::atomic<unsigned> places_ = 0;  // This many more helpers may join the job.
  unsigned started_ = 0;
};

}  // namespace

void run_in_parallel(std::size_t count, unsigned threads,
                     const std::function<void(std::size_t)>& work) {
  const auto job = std::make_shared<ParallelJob>(work, count);
  const auto useful = static_cast<unsigned>(std::min<std::size_t>(threads, count));
  if (useful <= 1) return job->take_part();
  auto& helpers = per_process<Helpers>();
  helpers.offer(job, useful - 1);
  job->take_part();
  helpers.withdraw(*job);
  if (spin_until([&] { return job->finished == count; })) return;
  for (std::size_t seen = job->finished; seen < count; seen = job->finished) {
    job->finished.wait(seen);
  }
}

void help_until(const std::function<bool()>& done) {
  auto& helpers = per_process<Helpers>();
  std::shared_ptr<ParallelJob> job;
  const auto has_news = [&] { return done() || (job = helpers.open_job()) != nullptr; };
  while (spin_until(has_news, 2 * spin_time) && !done()) {
    while (!done() && job->take_one()) {
    }
  }
}

}  // namespace headrace
