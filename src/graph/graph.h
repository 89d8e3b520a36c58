// The state behind a Graph, which is a captured program that can be replayed.
#pragma once

#include <memory>
#include <vector>

#include "graph/runner.h"
#include "runtime/operation_scope.h"

namespace headrace {

struct Graph::State {
  // Warms the program up and captures it, which blocks. If no recorder is given, this uses the back
  // end's own graphs, where it has them.
  State(std::shared_ptr<graph::Runner> of, const RunOptions& options,
        std::shared_ptr<Recorder> given);

  const std::shared_ptr<graph::Runner> runner;
  std::vector<ReplayHook> replay_hooks;
  // This is null if nothing was captured, and a replay then simply runs the program.
  std::shared_ptr<Recorder> recorder;
  graph::UnobservedTasks replays;
};

}  // namespace headrace
