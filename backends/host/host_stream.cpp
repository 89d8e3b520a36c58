#include "host/host_stream.h"

#include <sched.h>
#include <unistd.h>

#include <tuple>
#include <utility>

namespace headrace::host {
namespace {

// Lowers the priority of the calling thread; on Linux both calls affect only one thread. Only a
// privileged process can raise its priority.
void hint_priority(int priority) {
  std::ignore = nice(priority);
  // A SCHED_BATCH thread waits for its turn when it wakes, instead of preempting the computation.
  const sched_param none{};
  if (priority > 0) std::ignore = sched_setscheduler(0, SCHED_BATCH, &none);
}

}  // namespace

void Signal::raise() {
  const std::scoped_lock lock(mutex_);
  raised_ = true;
  changed_.notify_all();
}

bool Signal::raised() {
  const std::scoped_lock lock(mutex_);
  return raised_;
}

void Signal::wait() {
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [this] { return raised_; });
}

HostStream::HostStream(int priority) {
  if (priority != 0) worker_.post([priority] { hint_priority(priority); });
}

void HostStream::post(std::function<void()> job) {
  if (!delays_) return worker_.post(std::move(job));
  worker_.post([delays = delays_, job = std::move(job)] {
    delays->sleep();
    job();
  });
}

}  // namespace headrace::host
