#pragma once

#include <deque>
#include <exception>
#include <functional>
#include <mutex>
#include <optional>
#include <vector>

#include "core/event.h"
#include "graph/run_state.h"
#include "graph/runner.h"
#include "graph/stream_lease.h"

namespace headrace::graph {

// Puts a schedule on a device's streams, from the calling thread: it forks from one stream, issues
// the operations in the list's order with the plan's events between them, and joins.
class DeviceRunner final : public Runner {
 public:
  explicit DeviceRunner(Schedule planned);

  Task run(const RunOptions& options) override;

  // A run in which `launch` puts all the work on the stream that it is given.
  Task run_as(const RunOptions& options, std::span<const ReplayHook> replay_hooks,
              const std::function<void(const Stream&)>& launch);
  // Issues every operation into the capture that `origin` is in. Throws why one cannot be captured.
  void issue_captured(const Stream& origin, std::vector<ReplayHook>* replay_hooks);

  // Where runs with no stream of the caller's, and our own captures, begin and end.
  [[nodiscard]] const Stream& own_stream() const noexcept { return own_.stream; }

 private:
  // What a run's work needs until it has ended.
  struct Issued;

  // Blocks only for work that the run follows and that is still on the host.
  Task submit_run(const RunOptions& options, const char* name,
                  const std::function<void(const Stream& origin, Op& end)>& issue);
  void issue(const Stream& origin, StepScope& scope, Issued& issued);
  void perform(OpIndex step, StepScope& scope, Issued& issued);
  [[nodiscard]] const Stream& stream_of(std::size_t stream) const;

  StreamLease own_{schedule.device, 0};
  // For each lane. A named stream has one only if it is the default, which cannot be captured. That
  // stands in for it in every run, since a framework may remember where an operation has run.
  std::deque<std::optional<StreamLease>> leases_;
  std::vector<bool> is_host_work_;

  std::mutex issuing_;
  RunState run_state_{schedule};
};

}  // namespace headrace::graph
