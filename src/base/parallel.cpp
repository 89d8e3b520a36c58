#include "base/parallel.h"

#include <sched.h>

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <memory>
#include <mutex>
#include <vector>

#include "base/errors.h"
#include "base/process.h"

namespace headrace {
namespace {

// The indices are divided into one lane for each thread. A thread starts in the lane of the core
// that it is on, so a job that is repeated finds its data in the same caches.
class ParallelJob {
 public:
  ParallelJob(const std::function<void(std::size_t)>& work, std::size_t count, unsigned lanes)
      : work_(work), count_(count), claimed_(lanes) {}

  // Does one part of the job. Returns false if none was left.
  bool take_one() {
    const std::size_t lanes = claimed_.size();
    const auto core = static_cast<std::size_t>(std::max(sched_getcpu(), 0));
    for (std::size_t i = core; i < core + lanes; ++i) {
      const std::size_t lane = i % lanes;
      const std::size_t index = (lane * count_ / lanes) + claimed_[lane]++;
      if (index >= (lane + 1) * count_ / lanes) continue;
      work_(index);
      if (++finished_ == count_) finished_.notify_one();
      return true;
    }
    return false;
  }

  void take_part() {
    while (take_one()) {
    }
  }

  void await_end() const {
    if (spin_until([&] { return finished_ == count_; })) return;
    for (std::size_t seen = finished_; seen < count_; seen = finished_) finished_.wait(seen);
  }

 private:
  // A helper may see the job after it has ended, but then claims no index, and so never calls this.
  const std::function<void(std::size_t)>& work_;
  std::size_t count_;
  std::vector<std::atomic<std::size_t>> claimed_;
  std::atomic<std::size_t> finished_ = 0;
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
    if (job_.get() != &job) return;
    places_ = 0;
    job_ = nullptr;
  }

  // Takes a helper's place in the job, and returns the job. Returns null if there is no place.
  std::shared_ptr<ParallelJob> try_join() {
    if (places_ == 0) return nullptr;
    const std::scoped_lock lock(mutex_);
    if (places_ == 0) return nullptr;
    --places_;
    return job_;
  }

  // Gives back the place of a thread that leaves a job before its end.
  void leave(const ParallelJob& job) {
    const std::scoped_lock lock(mutex_);
    if (job_.get() != &job) return;
    ++places_;
    offered_.notify_one();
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
  const auto useful = static_cast<unsigned>(std::min<std::size_t>(threads, count));
  if (useful <= 1) {
    for (std::size_t index = 0; index < count; ++index) work(index);
    return;
  }
  const auto job = std::make_shared<ParallelJob>(work, count, useful);
  auto& helpers = per_process<Helpers>();
  helpers.offer(job, useful - 1);
  job->take_part();
  helpers.withdraw(*job);
  job->await_end();
}

void help_until(const std::function<bool()>& done) {
  auto& helpers = per_process<Helpers>();
  for (;;) {
    std::shared_ptr<ParallelJob> job;
    spin_until([&] { return done() || (job = helpers.try_join()) != nullptr; }, 2 * spin_time);
    if (!job) return;
    while (job->take_one()) {
      if (done()) return helpers.leave(*job);
    }
  }
}

}  // namespace headrace
