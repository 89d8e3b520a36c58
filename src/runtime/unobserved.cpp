#include "runtime/unobserved.h"

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <deque>
#include <iostream>
#include <list>
#include <mutex>
#include <set>
#include <tuple>
#include <utility>
#include <vector>

#include "base/errors.h"
#include "base/process.h"
#include "runtime/operation_scope.h"
#include "runtime/scheduler.h"

namespace headrace {
namespace {

// A collective that is still running at exit has this long to succeed or fail.
constexpr std::chrono::seconds wait_at_exit{5};
constexpr std::size_t max_remembered_causes = 64;

bool is_library_error(const std::exception_ptr& failure) noexcept {
  try {
    std::rethrow_exception(failure);
  } catch (const Error&) {
    return true;
  } catch (...) {
    return false;
  }
}

void fail_exit_if_unobserved() {
  if (report_unobserved_failures()) return;
  std::ignore = std::fflush(nullptr);
  std::_Exit(EXIT_FAILURE);
}

bool register_exit_check() {
  if (std::atexit(fail_exit_if_unobserved) == 0) return true;
  fail(Kind::memory, "cannot register the check for failures at exit");
}

}  // namespace

std::string message_of_failure(const std::exception_ptr& failure) {
  try {
    std::rethrow_exception(failure);
  } catch (const std::exception& error) {
    return error.what();
  } catch (const ForeignError& error) {
    return error.message;
  } catch (...) {
    return "an exception of an unknown type";
  }
}

// Holds the unobserved failures of the whole process, oldest first. Its mutex may be locked while
// the scheduler's is held. Entries are destroyed outside the mutex, since an exception may own the
// user's objects.
class FailureRegistry {
 public:
  struct Entry {
    std::shared_ptr<UnobservedFailures> owner;
    std::exception_ptr failure;
    // It is weak because a failed task that is alive fails every later reader of its memory.
    std::weak_ptr<TaskState> task;

    [[nodiscard]] const char* what() const noexcept { return owner->what_; }
  };
  using Entries = std::list<Entry>;

  // The caller of these three holds `mutex`.
  void add(Entry entry) {
    if (is_observed(entry)) return;
    ++entries_.emplace_back(std::move(entry)).owner->count_;
  }

  template <typename Matches>
  Entries take_if(const Matches& matches) {
    Entries taken;
    for (auto next = entries_.begin(); next != entries_.end();) {
      const auto entry = next++;
      if (!matches(*entry)) continue;
      --entry->owner->count_;
      taken.splice(taken.end(), entries_, entry);
    }
    return taken;
  }

  // Removes the entries that the program knows of, now that `failure` has been thrown to it.
  Entries observe(const std::exception_ptr& failure, const UnobservedFailures* owner) {
    remember(failure);
    if (owner != nullptr) remember(owner->fatal_);
    return take_if([&](const Entry& entry) {
      return is_observed(entry) || (shares_causes(entry) && entry.failure == failure);
    });
  }

  std::mutex mutex;
  std::vector<Task> to_finish;

 private:
  static bool shares_causes(const Entry& entry) {
    return entry.owner->causes_ == UnobservedFailures::Causes::shared;
  }

  [[nodiscard]] bool was_thrown(const std::exception_ptr& failure) const {
    return std::ranges::find(thrown_, failure) != thrown_.end();
  }

  [[nodiscard]] bool is_observed(const Entry& entry) const {
    return shares_causes(entry) && (was_thrown(entry.failure) || was_thrown(entry.owner->fatal_));
  }

  // The user's own exceptions are not kept, since they may hold tensors.
  void remember(const std::exception_ptr& failure) {
    if (!failure || was_thrown(failure) || !is_library_error(failure)) return;
    if (thrown_.size() == max_remembered_causes) thrown_.pop_front();
    thrown_.push_back(failure);
  }

  Entries entries_;
  std::deque<std::exception_ptr> thrown_;  // Tasks may yet fail with one of these.
};

void UnobservedFailures::track(const Task& task) {
  const TaskPtr& state = task.state();
  if (!state || state->captured_at || OperationScope::current() != nullptr) return;
  [[maybe_unused]] static const bool has_exit_check = register_exit_check();
  auto& registry = per_process<FailureRegistry>();
  const std::scoped_lock lock(registry.mutex);
  state->tracker = shared_from_this();
  if (state->is_failure_noted && !state->reported) {
    registry.add({state->tracker, state->failure, state});
  }
}

void UnobservedFailures::add(const std::exception_ptr& failure) {
  [[maybe_unused]] static const bool has_exit_check = register_exit_check();
  auto& registry = per_process<FailureRegistry>();
  const std::scoped_lock lock(registry.mutex);
  registry.add({shared_from_this(), failure, {}});
}

void UnobservedFailures::raise_oldest(Tasks which) {
  auto& registry = per_process<FailureRegistry>();
  std::unique_lock lock(registry.mutex);
  const auto taken = registry.take_if([&](const FailureRegistry::Entry& entry) {
    return entry.owner.get() == this && (which == Tasks::all || entry.task.expired());
  });
  lock.unlock();
  if (taken.empty()) return;
  for (const auto& entry : taken) {
    if (const TaskPtr task = entry.task.lock()) task->reported = true;
  }
  observe(taken.front().failure);
  std::rethrow_exception(taken.front().failure);
}

void UnobservedFailures::set_fatal(const std::exception_ptr& cause) noexcept {
  const std::scoped_lock lock(per_process<FailureRegistry>().mutex);
  fatal_ = cause;
}

void UnobservedFailures::observe(const std::exception_ptr& failure) const noexcept {
  if (is_our_thread()) return;
  auto& registry = per_process<FailureRegistry>();
  FailureRegistry::Entries observed;
  const std::scoped_lock lock(registry.mutex);
  observed = registry.observe(failure, this);
}

void note_task_failed(TaskState& task) noexcept {
  auto& registry = per_process<FailureRegistry>();
  const std::scoped_lock lock(registry.mutex);
  task.is_failure_noted = true;
  if (task.tracker) registry.add({task.tracker, task.failure, task.weak_from_this()});
}

void note_task_observed(TaskState& task) noexcept {
  if (task.owner_process.inherited()) return;
  const std::weak_ptr<TaskState> own = task.weak_from_this();
  auto& registry = per_process<FailureRegistry>();
  FailureRegistry::Entries observed;
  const std::scoped_lock lock(registry.mutex);
  observed = registry.take_if([&](const FailureRegistry::Entry& entry) {
    return !entry.task.owner_before(own) && !own.owner_before(entry.task);
  });
  // One of the library's threads only passes the exception on to another task.
  if (is_our_thread()) return;
  observed.splice(observed.end(), registry.observe(task.failure, task.tracker.get()));
}

void finish_before_exit(const Task& task) {
  // Handlers run in reverse order. This one goes before those of the drivers that the task needs,
  // even if the first task of the process was tracked before they were loaded.
  [[maybe_unused]] static const bool has_exit_check = register_exit_check();
  auto& registry = per_process<FailureRegistry>();
  const std::scoped_lock lock(registry.mutex);
  std::erase_if(registry.to_finish,
                [](const Task& each) { return each.state()->phase == TaskState::Phase::ended; });
  if (task.state()) registry.to_finish.push_back(task);
}

bool report_unobserved_failures() {
  auto& registry = per_process<FailureRegistry>();
  std::unique_lock lock(registry.mutex);
  const std::vector<Task> tasks = std::exchange(registry.to_finish, {});
  lock.unlock();
  for (const Task& task : tasks) task.settle();
  scheduler().await_all(std::chrono::steady_clock::now() + wait_at_exit);

  lock.lock();
  const auto lost = registry.take_if([](const FailureRegistry::Entry&) { return true; });
  lock.unlock();
  std::set<std::string> printed;
  for (const auto& entry : lost) {
    if (const TaskPtr task = entry.task.lock()) task->reported = true;
    const std::string line =
        text("headrace: ", entry.what(), " failed: ", message_of_failure(entry.failure), "\n");
    if (printed.insert(line).second) std::cerr << line;
  }
  return lost.empty();
}

void discard_unobserved_failures() {
  auto& registry = per_process<FailureRegistry>();
  FailureRegistry::Entries discarded;
  const std::scoped_lock lock(registry.mutex);
  discarded = registry.take_if([](const FailureRegistry::Entry&) { return true; });
}

}  // namespace headrace
