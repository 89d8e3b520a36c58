// The state behind Stream and Task handles. Unless a comment says otherwise, the scheduler's mutex
// guards each member.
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

  std::deque<TaskPtr> waiting;  // These tasks have not been issued yet, and are in order.
  bool issuing = false;         // A thread is now issuing this stream's tasks.
  // This thread waits for each task's event in turn. Only the issuing thread uses the member.
  std::optional<Worker> watcher;
  timeline::Clock::time_point last_end;  // Only the watcher uses this, while a trace is open.

  // CopyChain uses these three, without the scheduler's mutex.
  // This counts the bytes queued since a chain last switched streams.
  std::atomic<std::size_t> bytes_since_switch = 0;
  std::mutex alternate_mutex;
  StreamPtr alternate;  // A chain switches to this stream, which is created on first use.
};

struct Dependency {
  TaskPtr task;
  bool shares_failure = false;
};

class UnobservedFailures;

struct TaskState : std::enable_shared_from_this<TaskState> {
  enum class Phase : std::uint8_t { waiting, issued, ended };

  const OwnerProcess owner_process;
  Device device;  // This and the next two members are set once.
  RaceCheck::TaskRecordPtr race_record;
  std::unique_ptr<Event> captured_at;  // This is set if the task is part of a graph.
  Op op;  // Only the thread that issues, runs or ends the task uses this.

  bool is_brief = false;  // This is set once, by `submit_brief`.

  std::atomic<Phase> phase = Phase::waiting;
  std::condition_variable changed;
  std::exception_ptr failure;  // This is constant once the task has ended.
  // This is set for a copy on the host, which a waiting thread can help with.
  std::atomic<bool> takes_help = false;
  std::atomic<bool> reported = false;
  // The mutex in unobserved.cpp guards these two.
  // This is set if the task was returned to the program.
  std::shared_ptr<UnobservedFailures> tracker;
  bool is_failure_noted = false;

  StreamPtr stream;                      // This is cleared when the task ends.
  std::vector<Dependency> dependencies;  // These are cleared when the task is issued.
  // This is set if reaching the task's event does not imply success, because the task or one of its
  // dependencies has to be verified.
  bool provisional = false;
  // These dependencies have yet to be verified. The thread that uses `op` owns them.
  std::vector<TaskPtr> unverified;
  std::shared_ptr<Event> event;    // This is set while a device task is issued and has not failed.
  std::vector<StreamPtr> blocked;  // The next task of each of these streams waits for this task.

  // These time device work while a trace is open. The thread that uses `op` owns the first two.
  timeline::Clock::time_point issued_at;
  std::vector<TaskPtr> timed_after;
  std::atomic<timeline::Clock::time_point> ended_at;
};

}  // namespace headrace
