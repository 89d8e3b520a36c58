// What Stream and Task handles point to. Unless a member says otherwise, it is read and written
// under the scheduler's mutex.
#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <deque>
#include <exception>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "base/process.h"
#include "headrace/op.h"
#include "runtime/event.h"
#include "runtime/race_check.h"
#include "runtime/worker.h"
#include "trace/timeline.h"

namespace headrace {

using TaskPtr = std::shared_ptr<TaskState>;
using StreamPtr = std::shared_ptr<StreamState>;

struct StreamState {
  StreamState(Device on, hr_stream vendor_handle, bool is_borrowed, std::string called)
      : device(on), handle(vendor_handle), borrowed(is_borrowed), name(std::move(called)) {}
  StreamState(const StreamState&) = delete;
  StreamState& operator=(const StreamState&) = delete;
  ~StreamState();

  const OwnerProcess owner_process;
  const Device device;
  hr_stream const handle;
  const bool borrowed;
  const std::string name;

  std::deque<TaskPtr> waiting;  // not yet on the vendor's queue, in order
  bool issuing = false;         // one thread is moving them there
  // Sleeps on each task's event in turn. Used by the issuing thread alone.
  std::optional<Worker> watcher;
  timeline::Clock::time_point last_end;  // the watcher's own, while a trace is open

  // These belong to CopyChain, and not to the scheduler.
  std::atomic<std::size_t> bytes_since_switch = 0;  // queued since a chain last changed streams
  std::mutex alternate_mutex;
  StreamPtr alternate;  // the stream that it changes to, made at first use
};

struct Dependency {
  TaskPtr task;
  bool shares_failure = false;
};

class UnobservedFailures;

struct TaskState : std::enable_shared_from_this<TaskState> {
  enum class Phase : std::uint8_t { waiting, issued, ended };

  const OwnerProcess owner_process;
  Device device;  // set once, as are the next two
  RaceCheck::TaskRecordPtr race_record;
  std::unique_ptr<Event> captured_at;  // if it is part of a graph
  Op op;                               // belongs to whichever thread issues, runs or ends the task

  std::atomic<Phase> phase = Phase::waiting;
  std::condition_variable changed;
  std::exception_ptr failure;  // constant once the task has ended
  std::atomic<bool> reported = false;
  // These two are under the mutex in unobserved.cpp.
  std::shared_ptr<UnobservedFailures> tracker;  // if the task was returned to the program
  bool is_failure_noted = false;

  StreamPtr stream;                      // until it ends
  std::vector<Dependency> dependencies;  // until it is issued
  // Passing its event does not mean that it has succeeded: it has to be verified, or follows a task
  // that has.
  bool provisional = false;
  std::vector<TaskPtr> unverified;  // those tasks; belongs with `op`
  std::shared_ptr<Event> event;     // on a device, while it is issued and nothing has failed
  std::vector<StreamPtr> blocked;   // streams whose next task waits for this one

  // For work on a device while a trace is open. The first two belong with `op`.
  timeline::Clock::time_point issued_at;
  std::vector<TaskPtr> timed_after;
  std::atomic<timeline::Clock::time_point> ended_at;
};

}  // namespace headrace
