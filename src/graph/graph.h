#pragma once

#include <memory>
#include <vector>

#include "core/scope.h"
#include "graph/runner.h"

namespace headrace {

struct Graph::State {
  // Blocks. With no recorder, it uses the back end's own graphs if there are any.
  State(std::shared_ptr<graph::Runner> of, const RunOptions& options,
        std::shared_ptr<Recorder> given);

  const std::shared_ptr<graph::Runner> runner;
  std::vector<ReplayHook> replay_hooks;
  std::shared_ptr<Recorder> recorder;  // null if a replay is a run
  graph::UnobservedTasks replays;
};

}  // namespace headrace
