#include "graph/device_runner.h"

#include <algorithm>
#include <tuple>
#include <utility>

#include "base/errors.h"
#include "runtime/scheduler.h"
#include "runtime/stream_capture.h"
#include "trace/timeline.h"

namespace headrace::graph {
namespace {

// Returns true if an operation declares only host memory, and does more than read the program's
// input.
bool is_host_work(const Schedule& schedule, OpIndex step) {
  const Declaration& declared = schedule.operations[step].declaration;
  const auto is_on_host = [](const Tensor& tensor) { return tensor.device.is_host(); };
  const bool takes_results = !declared.reads.empty() && !schedule.needs[step].empty();
  return declared.after.empty() && (!declared.writes.empty() || takes_results) &&
         std::ranges::all_of(declared.reads, is_on_host) &&
         std::ranges::all_of(declared.writes, is_on_host);
}

void synchronize(const Stream& stream) {
  const Device device = stream.device();
  device.check(device.backend().stream_synchronize(device.index(), stream.handle()));
}

// Runs `work` under a capture, and adds the likely remedy to an error from the vendor or the user.
template <typename Work>
void with_capture_advice(const Work& work) {
  constexpr auto remedy =
      "; an operation of a graph cannot wait for the device, or copy to or "
      "from pageable memory, so move that out of the program";
  try {
    work();
  } catch (const Error& error) {
    if (error.kind() != Kind::device && error.kind() != Kind::invalid) throw;
    fail(error.kind(), "it cannot be captured: ", error.what(),
         error.kind() == Kind::device ? remedy : "");
  } catch (const std::exception& error) {
    fail(Kind::invalid, "it cannot be captured: ", error.what(), remedy);
  }
}

}  // namespace

struct DeviceRunner::Issued {
  Issued() = default;
  Issued(const Issued&) = delete;
  Issued& operator=(const Issued&) = delete;
  ~Issued() {
    if (!is_joined) return;
    for (Event& event : events) event.note_passed();
  }

  const Event& mark(const Stream& stream) {
    return events.emplace_back(stream.device(), stream.handle());
  }

  std::shared_ptr<const void> holds;
  std::deque<Event> events;
  // These are the tasks of the library calls that operations have made.
  std::vector<Task> tasks;
  // This is true once the run's task covers all of the work. That task drops this object when it
  // ends.
  bool is_joined = false;
};

DeviceRunner::DeviceRunner(Schedule planned) : Runner(std::move(planned)) {
  for (const StreamAssignment::LogicalStream& stream : schedule.assignment.streams) {
    auto& lease = leases_.emplace_back();
    if (!stream.named_stream || schedule.named_streams[*stream.named_stream].handle() == nullptr) {
      lease.emplace(schedule.device, stream.priority);
    }
  }
  for (OpIndex step = 0; step < schedule.operations.size(); ++step) {
    is_host_work_.push_back(is_host_work(schedule, step));
  }
}

Task DeviceRunner::run(const RunOptions& options) {
  refuse_misuse();
  if (const auto origin = capturing_stream(schedule.device, {}, options.follows)) {
    if (options.blocking)
      fail(Kind::invalid, "a graph cannot capture a blocking run; set blocking to false");
    const OperationScope* scope = OperationScope::current();
    record(*origin, declaration(options, "program"));
    issue_captured(*origin, scope != nullptr ? scope->replay_hooks : nullptr);
    return record(*origin, {});
  }
  return submit_run(options, "program", [this](const Stream& origin, Op& end) {
    const auto issued = std::make_shared<Issued>();
    issued->holds = std::exchange(end.holds, issued);
    const OperationScope* outer = OperationScope::current();
    StepScope scope(run_state_);
    scope.outer = outer;
    const auto issue_error = attempt([&] { issue(origin, scope, *issued); });
    end.after = std::move(issued->tasks);
    issued->is_joined = !issue_error;
    for (std::size_t stream = 0; issue_error && stream < leases_.size(); ++stream) {
      std::ignore = attempt([&] { synchronize(stream_of(stream)); });
    }
    const auto failure = run_state_.end();
    if (failure || issue_error) std::rethrow_exception(failure ? failure : issue_error);
  });
}

Task DeviceRunner::run_as(const RunOptions& options, std::span<const ReplayHook> replay_hooks,
                          const std::function<void(const Stream&)>& launch) {
  refuse_misuse();
  if (capturing_stream(schedule.device, {}, options.follows)) {
    fail(Kind::invalid, "a graph cannot capture the replay of another; call Program::run instead");
  }
  std::vector<ReplayCallbacks> callbacks;
  RunOptions unblocked = options;
  unblocked.blocking = false;
  Task task = submit_run(unblocked, "replay", [&](const Stream& origin, Op& end) {
    for (const ReplayHook& hook : replay_hooks) callbacks.push_back(hook(origin));
    launch(origin);
    if (callbacks.empty()) return;
    end.verify = [callbacks] {
      for (const ReplayCallbacks& each : callbacks) each.verify();
    };
  });
  for (const ReplayCallbacks& each : callbacks) each.follow(task);
  if (options.blocking) task.wait();
  return task;
}

Task DeviceRunner::submit_run(const RunOptions& options, const char* name,
                              const std::function<void(const Stream&, Op&)>& issue) {
  OperationScope* scope = OperationScope::current();
  std::vector<Stream> follows = options.follows;
  if (scope != nullptr && scope->stream != nullptr) follows.push_back(*scope->stream);
  const auto callers = std::ranges::find(follows, schedule.device, &Stream::device);
  const Stream origin = callers != follows.end() ? *callers : own_stream();
  follows.insert(follows.end(), schedule.named_streams.begin(), schedule.named_streams.end());

  std::unique_lock lock(issuing_);
  Op end = declaration(options, name);
  if (scope != nullptr) scope->touch(end);
  Op gate{.reads = end.reads, .writes = end.writes};
  for (const Stream& stream : follows) {
    if (stream != origin) gate.after.push_back(submit_now(stream, {}));
  }
  Task task = submit_now(origin, std::move(gate));
  if (!scheduler().failed(*task.state())) {
    if (const auto failure = attempt([&] { issue(origin, end); })) {
      end.enqueue = [failure](hr_stream) { std::rethrow_exception(failure); };
    }
    end.after.push_back(std::move(task));
    task = submit_now(origin, std::move(end));
  }
  for (const Stream& named : schedule.named_streams) {
    if (named != origin) submit_now(named, {.after = {task}});
  }
  lock.unlock();
  if (scope != nullptr) scope->started.push_back(task);
  if (options.blocking) task.wait();
  return task;
}

void DeviceRunner::issue_captured(const Stream& origin, std::vector<ReplayHook>* replay_hooks) {
  const std::scoped_lock lock(issuing_);
  const OperationScope* outer = OperationScope::current();
  StepScope scope(run_state_);
  scope.outer = outer;
  scope.is_captured = true;
  scope.replay_hooks = replay_hooks;
  Issued issued;
  const auto issue_error = attempt([&] { issue(origin, scope, issued); });
  const auto failure = run_state_.end();
  if (failure || issue_error) std::rethrow_exception(failure ? failure : issue_error);
}

void DeviceRunner::issue(const Stream& origin, StepScope& scope, Issued& issued) {
  const StreamAssignment& assignment = schedule.assignment;
  const auto order = [&](const Event& event, const Stream& stream) {
    event.order(schedule.device, stream.handle());
  };
  scope.program = static_cast<const Runner*>(this);
  run_state_.begin();
  const Event& fork = issued.mark(origin);
  std::vector<const Event*> ends(assignment.steps.size());
  for (OpIndex i = 0; i < assignment.steps.size(); ++i) {
    const StreamAssignment::Step& step = assignment.steps[i];
    const Stream& stream = stream_of(step.stream);
    if (step.place == 0 && step.waits.empty()) order(fork, stream);
    for (const OpIndex awaited : step.waits) order(*ends[awaited], stream);
    scope.stream = &stream;
    if (!run_state_.skips(i)) perform(i, scope, issued);
    if (step.is_awaited) ends[i] = &issued.mark(stream);
  }
  // Join each stream to the origin. A stream whose last step is awaited is already joined, through
  // the stream that waits for it.
  for (std::size_t stream = 0; stream < assignment.streams.size(); ++stream) {
    if (assignment.steps[assignment.streams[stream].steps.back()].is_awaited) continue;
    order(issued.mark(stream_of(stream)), origin);
  }
}

void DeviceRunner::perform(OpIndex step, StepScope& scope, Issued& issued) {
  const Stream& stream = *scope.stream;
  const auto work = [&] { schedule.operations[step].work(stream); };
  const auto work_captured = [&] {
    if (is_host_work_[step]) {
      fail(Kind::invalid,
           "it declares only host memory, so a replay would leave it out; move it "
           "out of the program, or declare its tensors on the device");
    }
    work();
    // Recording an event fails at once if the operation has invalidated the capture without
    // noticing.
    issued.mark(stream);
  };
  const auto work_now = [&] {
    if (is_host_work_[step]) synchronize(stream);
    work();
  };
  const auto join = [&](const Task& task) {
    const Task gate = submit_now(stream, {.after = {task}});
    if (!scheduler().failed(*gate.state())) return issued.tasks.push_back(task);
    // The operation has already handled a failure that was reported to it.
    if (task.state()->reported) return;
    task.wait();
    gate.wait();
  };

  scope.step = step;
  const bool is_timed = timeline::is_on() && !scope.is_captured;
  if (is_timed) submit_now(stream, {});
  auto failure =
      attempt([&] { scope.is_captured ? with_capture_advice(work_captured) : work_now(); });
  for (const Task& task : std::exchange(scope.started, {})) {
    if (const auto late = attempt([&] { join(task); }); !failure) failure = late;
  }
  if (failure) run_state_.fail(step, failure);
  if (is_timed) {
    submit_now(stream, {.holds = shared_from_this(), .name = schedule.name_of(step).c_str()});
  }
}

const Stream& DeviceRunner::stream_of(std::size_t stream) const {
  if (leases_[stream]) return leases_[stream]->stream;
  return schedule.named_streams[*schedule.assignment.streams[stream].named_stream];
}

}  // namespace headrace::graph
