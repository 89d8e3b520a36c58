#include "runtime/scheduler.h"

#include <algorithm>
#include <iterator>
#include <ranges>
#include <tuple>
#include <utility>

#include "base/errors.h"
#include "runtime/dependents.h"
#include "runtime/operation_scope.h"
#include "runtime/stream_capture.h"
#include "runtime/unobserved.h"

namespace headrace {
namespace {

using Phase = TaskState::Phase;

// Returns a dependency that keeps `task` from being issued, or null.
TaskState* blocker_of(TaskState& task) {
  // The last dependency is likely to end last, so starting there avoids a wake-up for each of the
  // others.
  for (const Dependency& each : std::views::reverse(task.dependencies)) {
    TaskState& earlier = *each.task;
    const bool has_event = earlier.event && &earlier.device.backend() == &task.device.backend();
    if (earlier.phase != Phase::ended && !has_event) return &earlier;
  }
  return nullptr;
}

// Has the end of a brief task noticed as soon as it comes. The caller holds the mutex.
void hurry(const TaskState& task) {
  if (task.is_brief && task.phase == Phase::issued) task.stream->watcher->hurry();
}

// Only collectives have `verify`, and their library may have to connect to other ranks before it
// can queue one.
bool issue_may_block(const TaskState& task) { return task.op.blocks || task.op.verify != nullptr; }

// Waits for the stream after a failed call, since queued work may still use the task's memory. An
// error is ignored, because the task has already failed.
void synchronize_after_failure(const StreamState& stream) noexcept {
  std::ignore = stream.device.backend().stream_synchronize(stream.device.index(), stream.handle);
}

void call_in_order(const StreamState& stream, std::function<void()> function) {
  using Boxed = std::unique_ptr<std::function<void()>>;
  Boxed boxed = std::make_unique<Boxed::element_type>(std::move(function));
  stream.device.check(stream.device.backend().call(
      stream.device.index(), stream.handle,
      [](void* argument) { (*Boxed(static_cast<Boxed::pointer>(argument)))(); }, boxed.get()));
  std::ignore = boxed.release();  // The stream owns it now.
}

std::vector<const StreamState*> enclosing_runs() {
  const OperationScope* scope = OperationScope::current();
  return scope != nullptr ? scope->runs() : std::vector<const StreamState*>();
}

std::exception_ptr check_for_race(TaskState& task, Access access) {
  std::vector<RaceCheck::TaskRecordPtr> earlier;
  earlier.reserve(task.dependencies.size());
  for (const Dependency& each : task.dependencies) earlier.push_back(each.task->race_record);
  auto& check = per_process<RaceCheck>();
  task.race_record = check.begin(task.stream->name, earlier);
  const char* name = task.op.name != nullptr ? task.op.name : "an op";
  return check.add_access(*task.race_record, {text(name, " on ", task.stream->name),
                                              std::move(access.reads), std::move(access.writes)});
}

// Throws if the stream is capturing. Work queued there would not run, and waiting for it would
// invalidate the capture.
void refuse_capturing(const StreamState& stream) {
  if (!is_capturing(stream)) return;
  fail(Kind::invalid, "the stream is capturing a graph, which can take copies, collectives and ",
       "programs, but not this call; make it before or after the capture");
}

// Runs a host op on the calling thread. `enqueue` gets the null stream, which does work at once.
std::exception_ptr run_on_host(const Op& op, const StreamState& stream) {
  const timeline::OnTrack track(stream.name);
  const auto begin = timeline::is_on() ? timeline::Clock::now() : timeline::Clock::time_point();
  auto failure = attempt([&] {
    if (op.enqueue) op.enqueue(nullptr);
    if (op.run) op.run();
  });
  if (op.name != nullptr && begin != timeline::Clock::time_point()) {
    timeline::note({{}, op.name, begin, timeline::Clock::now(), op.bytes, failure != nullptr});
  }
  return failure;
}

// Records device work in the trace. Events have no timestamps, so the work is taken to begin when
// its last dependency was seen to end.
void note_device_work(TaskState& task, StreamState& stream, bool failed) {
  const auto end = timeline::Clock::now();
  auto begin = std::exchange(stream.last_end, end);
  // An op that only marks a point represents the work that others have queued on the stream since
  // the library's previous op.
  if (task.op.enqueue || begin == timeline::Clock::time_point()) {
    begin = std::max(begin, task.issued_at);
  }
  for (const TaskPtr& earlier : std::exchange(task.timed_after, {})) {
    begin = std::max(begin, earlier->ended_at.load());
  }
  task.ended_at = end;
  if (task.op.name == nullptr) return;
  timeline::note({stream.name, task.op.name, std::min(begin, end), end, task.op.bytes, failed});
}

}  // namespace

TaskPtr Scheduler::submit(const StreamPtr& stream, Op op, bool is_brief) {
  auto task = std::make_shared<TaskState>();
  task->is_brief = is_brief;
  task->device = stream->device;
  task->provisional = op.verify != nullptr;
  task->stream = stream;
  Access access{RangeSet(std::move(op.reads)), RangeSet(std::move(op.writes))};
  const std::vector<Task> after = std::move(op.after);
  op.blocks = op.enqueue && (op.blocks || stream->device.copy_blocks());
  const bool is_for_this_thread = !op.blocks || stream->borrowed;
  task->op = std::move(op);
  std::vector<const StreamState*> runs = enclosing_runs();
  const bool is_nested = !runs.empty();
  std::optional<Access> checked;
  if (RaceCheck::is_on() && !is_nested) checked = access;  // The enclosing run checks a nested op.
  {
    const std::scoped_lock lock(mutex_);
    task->dependencies = tracker_.add(task, std::move(access), is_nested);
    auto place = stream->waiting.end();
    if (is_nested) {
      Dependents later(std::move(runs));
      std::erase_if(task->dependencies,
                    [&](const auto& each) { return later.include(*each.task); });
      place =
          std::ranges::find_if(stream->waiting, [&](auto& each) { return later.include(*each); });
    }
    for (const Task& earlier : after) {
      if (earlier.state()) task->dependencies.push_back({earlier.state(), true});
    }
    if (checked) task->failure = check_for_race(*task, std::move(*checked));
    stream->waiting.insert(place, task);
    ++unfinished_;
  }
  advance({stream}, is_for_this_thread ? task.get() : nullptr);
  return task;
}

std::vector<Dependency> Scheduler::conflicts(Access access) {
  Dependents later(enclosing_runs());
  const std::scoped_lock lock(mutex_);
  std::vector<Dependency> found = tracker_.find(access);
  std::erase_if(found, [&](const Dependency& each) { return later.include(*each.task); });
  return found;
}

bool Scheduler::conflicts_only_on(const StreamState* stream, Access access) {
  std::vector<Dependency> found;  // These are destroyed after the lock is released.
  const std::scoped_lock lock(mutex_);
  found = tracker_.find(access);
  return std::ranges::all_of(found, [&](const Dependency& each) {
    return each.task->event && each.task->stream.get() == stream;
  });
}

bool Scheduler::order_directly(TaskState& task, const StreamState& stream) {
  // The race check and the trace learn of a wait from its task.
  if (!stream.borrowed || RaceCheck::is_on() || timeline::is_on()) return false;
  if (&task.device.backend() != &stream.device.backend()) return false;
  std::shared_ptr<Event> event;
  {
    const std::scoped_lock lock(mutex_);
    if (!task.event || !stream.waiting.empty()) return false;
    if (task.stream.get() == &stream) return true;
    event = task.event;
  }
  return !attempt([&] { event->order(stream.device, stream.handle); });
}

bool Scheduler::waits_for_this_thread(const TaskState& task) {
  if (OperationScope::current() == nullptr) return false;
  Dependents later(enclosing_runs());
  const std::scoped_lock lock(mutex_);
  return later.include(task);
}

bool Scheduler::done(TaskState& task) {
  if (task.phase == Phase::ended) return true;
  if (task.device.is_host()) return false;
  std::unique_lock lock(mutex_);
  if (task.provisional) hurry(task);
  const auto event = task.provisional ? nullptr : task.event;
  lock.unlock();
  return (event && event->reached()) || task.phase == Phase::ended;
}

bool Scheduler::failed(TaskState& task) {
  const std::scoped_lock lock(mutex_);
  return task.failure != nullptr;
}

bool Scheduler::await(TaskState& task, Phase phase, Deadline deadline) {
  const auto reached = [&] { return task.phase >= phase; };
  std::unique_lock lock(mutex_);
  hurry(task);
  if (deadline) return task.changed.wait_until(lock, *deadline, reached);
  task.changed.wait(lock, reached);
  return true;
}

void Scheduler::await_all(Deadline deadline) {
  const auto is_idle = [this] { return unfinished_ == 0; };
  std::unique_lock lock(mutex_);
  if (deadline) {
    idle_.wait_until(lock, *deadline, is_idle);
  } else {
    idle_.wait(lock, is_idle);
  }
}

void Scheduler::advance(std::vector<StreamPtr> streams, const TaskState* own) {
  while (!streams.empty()) {
    const StreamPtr stream = std::move(streams.back());
    streams.pop_back();

    std::unique_lock lock(mutex_);
    if (stream->issuing) continue;
    stream->issuing = true;
    while (!stream->waiting.empty()) {
      const TaskPtr task = stream->waiting.front();
      if (TaskState* blocker = blocker_of(*task)) {
        auto& blocked = blocker->blocked;
        if (blocked.empty() || blocked.back() != stream) blocked.push_back(stream);
        hurry(*blocker);
        break;
      }
      const bool may_stay = task.get() == own && streams.empty();
      if (issue_may_block(*task) && !may_stay && issue_on_new_thread(stream, task)) break;
      // It is already set if the race check found a race.
      std::exception_ptr failure = task->failure;
      Events events;
      for (const auto& [earlier, shares_failure] : std::exchange(task->dependencies, {})) {
        if (earlier->failure && shares_failure && !failure) failure = earlier->failure;
        if (earlier->event && earlier->stream != stream) events.push_back(earlier->event);
        if (earlier->event && timeline::is_on()) task->timed_after.push_back(earlier);
        if (earlier->event && earlier->provisional && shares_failure) {
          task->unverified.push_back(earlier);
          task->provisional = true;
        }
      }
      stream->waiting.pop_front();

      lock.unlock();
      if (stream->device.is_host()) {
        issue_on_host(task, stream, failure, streams);
      } else {
        issue_on_device(task, stream, failure, events, streams);
      }
      events.clear();
      lock.lock();
    }
    stream->issuing = false;
  }
}

bool Scheduler::issue_on_new_thread(const StreamPtr& stream, const TaskPtr& task) {
  return !attempt([&] {
    start_thread("hr-issue", [this, stream, task] { advance({stream}, task.get()); }).detach();
  });
}

void Scheduler::issue_on_host(const TaskPtr& task, const StreamPtr& stream,
                              std::exception_ptr failure, std::vector<StreamPtr>& unblocked) {
  // No thread waits for this phase, since host streams are never borrowed.
  task->phase = Phase::issued;
  const auto refused = attempt([&] {
    call_in_order(*stream, [this, task, failure, stream = stream.get()] {
      end_and_advance(*task, failure ? failure : run_on_host(task->op, *stream));
    });
  });
  if (refused) end(*task, refused, unblocked);
}

void Scheduler::issue_on_device(const TaskPtr& task, const StreamPtr& stream,
                                std::exception_ptr failure, const Events& events,
                                std::vector<StreamPtr>& unblocked) {
  if (const auto refusal = attempt([&] { refuse_capturing(*stream); })) {
    // The query may have failed on a usable stream, so it is repeated. If it then succeeds, the
    // task fails but is still issued, because later tasks rely on its place in the stream.
    if (attempt([&] { refuse_capturing(*stream); })) return end(*task, refusal, unblocked);
    if (!failure) failure = refusal;
  }
  if (timeline::is_on()) task->issued_at = timeline::Clock::now();
  // A task that will not run still waits for its events, since later tasks may rely on that order.
  const auto refused = attempt([&] {
    for (const auto& event : events) event->order(stream->device, stream->handle);
    if (!failure && task->op.enqueue) task->op.enqueue(stream->handle);
  });
  if (!failure) failure = refused;

  const auto unwatched = attempt([&] {
    auto event = std::make_shared<Event>(stream->device, stream->handle);
    if (!stream->watcher) stream->watcher.emplace("hr-watch");
    bool is_lazy = false;
    {
      const std::scoped_lock lock(mutex_);
      is_lazy = task->is_brief && !failure && task->blocked.empty();
      task->failure = failure;
      if (!failure) task->event = event;
      enter(*task, Phase::issued, unblocked);
    }
    ((*stream->watcher).*(is_lazy ? &Worker::post_lazily : &Worker::post))(
        [this, task, event, failure, &watched = *stream, unordered = refused ? events : Events()] {
          // After a failed call, the stream may not be waiting for these events, and the task must
          // not end before them.
          for (const auto& earlier : unordered)
            std::ignore = attempt([&] { earlier->synchronize(); });
          auto fault = attempt([&] { event->synchronize(); });
          if (fault) synchronize_after_failure(watched);
          if (task->issued_at != timeline::Clock::time_point()) {
            note_device_work(*task, watched, failure || fault);
          }
          if (!fault && !failure) fault = attempt([&] { verify(*task); });
          end_and_advance(*task, failure ? failure : fault);
        });
  });
  if (unwatched) {
    if (task->op.enqueue || task->op.holds) synchronize_after_failure(*stream);
    end(*task, failure ? failure : unwatched, unblocked);
  }
}

void Scheduler::verify(TaskState& task) {
  for (const TaskPtr& earlier : task.unverified) {
    await(*earlier, Phase::ended);
    if (earlier->failure) std::rethrow_exception(earlier->failure);
  }
  if (task.op.verify) task.op.verify();
}

void Scheduler::end(TaskState& task, const std::exception_ptr& failure,
                    std::vector<StreamPtr>& unblocked) {
  if (task.race_record) per_process<RaceCheck>().end(*task.race_record);
  task.op = {};  // This comes first, so that a waiter finds the memory released.
  task.unverified.clear();
  task.timed_after.clear();
  StreamPtr stream;
  std::shared_ptr<Event> event;
  const std::scoped_lock lock(mutex_);
  // Destroying either may call the back end, so both are destroyed after the lock is released.
  stream = std::move(task.stream);
  event = std::move(task.event);
  task.failure = failure;
  if (failure) {
    any_failed_ = true;
    note_task_failed(task);
  }
  enter(task, Phase::ended, unblocked);
  if (--unfinished_ == 0) idle_.notify_all();
}

void Scheduler::enter(TaskState& task, Phase phase, std::vector<StreamPtr>& unblocked) {
  task.phase = phase;
  task.changed.notify_all();
  std::ranges::move(task.blocked, std::back_inserter(unblocked));
  task.blocked.clear();
}

void Scheduler::end_and_advance(TaskState& task, const std::exception_ptr& failure) {
  std::vector<StreamPtr> unblocked;
  end(task, failure, unblocked);
  advance(std::move(unblocked));
}

}  // namespace headrace
