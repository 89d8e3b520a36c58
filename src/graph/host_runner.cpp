#include "graph/host_runner.h"

#include <algorithm>
#include <chrono>
#include <functional>
#include <span>
#include <utility>

#include "base/errors.h"
#include "graph/interpreted_work.h"
#include "runtime/scheduler.h"
#include "trace/timeline.h"
#include "transfer/copy_queues.h"

namespace headrace::graph {
namespace {

using timeline::Clock;

// Handing a step to another core takes about this long, so shorter steps all run on one thread.
constexpr std::chrono::nanoseconds tiny_step{300};
// A shared run of tiny steps may take this long for each, so it is then compared with one in order.
constexpr std::chrono::microseconds small_step{3};
// Threads take turns at an interpreter's lock, and sleep while they wait for it. Whether they gain
// on steps between these two times depends on how much of a step runs without the lock.
constexpr std::chrono::microseconds short_interpreted_step{10};
constexpr std::chrono::microseconds long_interpreted_step{300};

bool is_interpreted(const Operation& operation) {
  return operation.work.target<InterpretedWork>() != nullptr;
}

std::unique_ptr<InterpretedWork::Session>& current_session() {
  // NOLINTNEXTLINE(cppcoreguidelines-pro-type-static-cast-downcast): only steps call this.
  return static_cast<StepScope*>(OperationScope::current())->session;
}

// Makes interpreted work use its thread's session, and other work pause that session.
Program::Work in_session(Program::Work work) {
  if (const auto* interpreted = work.target<InterpretedWork>()) {
    return [own = *interpreted](const Stream& stream) {
      auto& session = current_session();
      if (!session) session = own.open();
      own.call(*session, stream);
    };
  }
  return [work = std::move(work)](const Stream& stream) {
    if (const auto& session = current_session()) session->pause();
    work(stream);
  };
}

ThreadChoice thread_choice_for(const std::vector<Operation>& operations) {
  // A run in order would ignore the priorities.
  const auto priority = [](const Operation& each) { return each.declaration.priority; };
  if (std::ranges::adjacent_find(operations, std::not_equal_to(), priority) != operations.end()) {
    return {tiny_step, tiny_step};
  }
  if (std::ranges::none_of(operations, is_interpreted)) return {tiny_step, small_step};
  return {short_interpreted_step, long_interpreted_step};
}

}  // namespace

HostRunner::HostRunner(Schedule planned, std::size_t limit)
    : Runner(std::move(planned)),
      has_sessions_(std::ranges::any_of(schedule.operations, is_interpreted)),
      thread_choice_(thread_choice_for(schedule.operations)) {
  const auto& streams = schedule.assignment.streams;
  const std::size_t threads = std::min(streams.size(), limit + schedule.named_streams.size());
  for (const Operation& operation : schedule.operations) {
    works_.push_back(has_sessions_ ? in_session(operation.work) : operation.work);
  }
  try {
    while (workers_.size() + 1 < threads) {
      const std::shared_ptr<ScheduleJitter> delays = ScheduleJitter::from_environment();
      workers_.push_back(
          start_thread("hr-program", [this, delays] { take_steps(false, delays.get()); }));
    }
  } catch (...) {
    stop_workers();
    throw;
  }
}

HostRunner::~HostRunner() { stop_workers(); }

// A worker runs steps only while a run holds this runner, so the destructor never runs on a worker.
void HostRunner::stop_workers() noexcept {
  dispatcher_.close();
  for (std::thread& worker : workers_) worker.join();
}

[[gnu::always_inline]] inline void HostRunner::perform(const Program::Work& work, OpIndex step,
                                                       StepScope& scope) {
  if (run_state_.skips(step)) [[unlikely]]
    return;
  scope.step = step;
  try {
    work(here_);
  } catch (...) {
    run_state_.fail(step, std::current_exception());
  }
  if (!scope.started.empty()) [[unlikely]]
    await_calls(scope);
}

Task HostRunner::run(const RunOptions& options) {
  refuse_misuse();
  OperationScope* scope = OperationScope::current();
  if (scope != nullptr && scope->is_captured) {
    fail(Kind::invalid, "a graph cannot capture a host program; run it before or after the replay");
  }
  const bool is_quick = !options.never_inline && is_brief_.load(std::memory_order_relaxed);
  const bool has_streams = !options.follows.empty() || !schedule.named_streams.empty();
  if ((options.blocking || is_quick) && !has_streams && scheduler().is_clear() &&
      !RaceCheck::is_on()) {
    const auto failure = attempt([this] { run_steps(nullptr); });
    if (!failure) return {};
    if (options.blocking || scope != nullptr) std::rethrow_exception(failure);
    Op failed = declaration(options, nullptr);
    failed.run = [failure] { std::rethrow_exception(failure); };
    return submit(stream_, std::move(failed));
  }

  Op op = declaration(options, "program");
  op.writes.insert(op.writes.end(), schedule.resources.begin(), schedule.resources.end());
  op.after = marks_on(options.follows);
  for (Task& mark : marks_on(schedule.named_streams)) op.after.push_back(std::move(mark));
  if (scope != nullptr) {
    scope->touch(op);
    for (const Task& mark : op.after) mark.wait();
    await_conflicts({RangeSet(std::move(op.reads)), RangeSet(std::move(op.writes))});
    run_steps(nullptr);
    return {};
  }

  op.run = [this] { run_steps(stream_.state().get()); };
  Task task = submit(stream_, std::move(op));
  for (const Stream& named : schedule.named_streams) submit(named, {.after = {task}});
  const auto callers = std::ranges::find(options.follows, Device(), &Stream::device);
  if (callers != options.follows.end()) submit(*callers, {.after = {task}});
  if (options.blocking) task.wait();
  return task;
}

void HostRunner::run_steps(const StreamState* task_stream) {
  const std::scoped_lock lock(running_);
  outer_ = OperationScope::current();
  task_stream_ = task_stream;
  run_state_.begin();
  const auto start = Clock::now();
  if (!delays_ && (thread_choice_.in_order() || schedule.assignment.streams.size() == 1)) {
    run_in_order();
  } else {
    dispatcher_.start();
    take_steps(true, delays_.get());
    if (has_sessions_) const std::scoped_lock all_closed(sessions_);
  }
  const auto taken = Clock::now() - start;
  is_brief_.store(taken < spin_time, std::memory_order_relaxed);
  // A run that failed may have skipped its long steps.
  if (const auto failure = run_state_.end()) std::rethrow_exception(failure);
  thread_choice_.note(ThreadChoice::Duration(taken) / std::max<std::size_t>(works_.size(), 1));
}

void HostRunner::run_in_order() {
  StepScope scope(run_state_);
  enter(scope);
  const std::span works(works_);
  const bool is_timed = timeline::is_on();
  for (OpIndex step = 0; step < works.size(); ++step) {
    is_timed ? perform_timed(works[step], step, scope) : perform(works[step], step, scope);
  }
}

void HostRunner::take_steps(bool is_leader, ScheduleJitter* delays) {
  StepScope scope(run_state_);
  while (auto step = dispatcher_.take(is_leader)) {
    if (delays != nullptr) delays->sleep();
    std::shared_lock open(sessions_, std::defer_lock);
    if (has_sessions_) open.lock();
    enter(scope);
    // A session lasts while steps are ready, so a thread never waits with the interpreter's lock.
    while (step) {
      const Program::Work& work = works_[*step];
      timeline::is_on() ? perform_timed(work, *step, scope) : perform(work, *step, scope);
      dispatcher_.finish(*step);
      step = scope.session && delays == nullptr ? dispatcher_.try_take() : std::nullopt;
    }
    scope.session.reset();
  }
}

void HostRunner::enter(StepScope& scope) const noexcept {
  scope.outer = outer_;
  scope.program = static_cast<const Runner*>(this);
  scope.run = task_stream_;
}

void HostRunner::perform_timed(const Program::Work& work, OpIndex step, StepScope& scope) {
  if (run_state_.skips(step)) return;
  const auto begin = Clock::now();
  perform(work, step, scope);
  timeline::note({schedule.stream_names[schedule.assignment.steps[step].stream],
                  schedule.name_of(step), begin, Clock::now(), 0, run_state_.has_failed(step)});
}

void HostRunner::await_calls(StepScope& scope) {
  if (scope.session) scope.session->pause();
  for (const Task& task : std::exchange(scope.started, {})) {
    const auto await = [&] {
      task.settle();
      if (task.unreported_failure()) task.wait();
    };
    if (auto failure = attempt(await)) run_state_.fail(scope.step, std::move(failure));
  }
}

}  // namespace headrace::graph
