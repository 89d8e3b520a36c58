// Runs a program on the streams of a device.
#pragma once

#include <deque>
#include <exception>
#include <functional>
#include <mutex>
#include <optional>
#include <vector>

#include "graph/run_state.h"
#include "graph/runner.h"
#include "graph/stream_lease.h"
#include "runtime/event.h"

namespace headrace::graph {

// Issues a schedule from the calling thread. It forks from one origin stream, issues the operations
// in program order with the assigned events between them, and joins the origin again.
class DeviceRunner final : public Runner {
 public:
  explicit DeviceRunner(Schedule planned);

  Task run(const RunOptions& options) override;

  // Starts a run whose work all comes from `launch`, which enqueues it on the stream that it is
  // given.
  Task run_as(const RunOptions& options, std::span<const ReplayHook> replay_hooks,
              const std::function<void(const Stream&)>& launch);
  // Issues every operation into the capture that `origin` is in. If an operation cannot be
  // captured, this throws the reason.
  void issue_captured(const Stream& origin, std::vector<ReplayHook>* replay_hooks);

  // Returns the origin stream of our own captures, and of runs for which the caller gives no
  // stream.
  [[nodiscard]] const Stream& own_stream() const noexcept { return own_.stream; }

 private:
  // Holds the events and memory that a run's work needs until it has ended.
  struct Issued;

  // Calls `issue` between two tasks on the origin stream, which order the run with the scheduler's
  // other work. It blocks only for work that the run follows and that is still on the host.
  Task submit_run(const RunOptions& options, const char* name,
                  const std::function<void(const Stream& origin, Op& end)>& issue);
  void issue(const Stream& origin, StepScope& scope, Issued& issued);
  void perform(OpIndex step, StepScope& scope, Issued& issued);
  [[nodiscard]] const Stream& stream_of(std::size_t stream) const;

  StreamLease own_{schedule.device, 0};
  // There is one entry for each logical stream. A stream that the user named needs a lease only if
  // it is the default stream, which cannot be captured. The lease then replaces it in every run,
  // since a framework may remember where an operation has run.
  std::deque<std::optional<StreamLease>> leases_;
  std::vector<bool> is_host_work_;

  std::mutex issuing_;
  RunState run_state_{schedule};
};

}  // namespace headrace::graph
