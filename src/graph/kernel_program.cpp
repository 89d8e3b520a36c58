#include "graph/kernel_program.h"

#include <utility>

#include "base/errors.h"
#include "graph/graph.h"

namespace headrace::graph {

KernelProgram::KernelProgram(Device device, const KernelPlan& plan,
                             std::vector<Operation> operations, std::size_t threads,
                             std::vector<Stream> streams) {
  StreamAssignment assignment = plan.assignment;
  const std::size_t count = assignment.streams.size();
  if (operations.size() != assignment.steps.size() ||
      (!device.is_host() && streams.size() < count)) {
    fail(Kind::invalid, "a plan of ", assignment.steps.size(), " steps on ", count,
         " streams was given ", operations.size(), " operations and ", streams.size(), " streams");
  }
  while (streams.size() > (device.is_host() ? 0 : count)) streams.pop_back();
  for (std::size_t i = 0; i < streams.size(); ++i) assignment.streams[i].named_stream = i;
  runner_ = Runner::of({device, std::move(operations), plan.footprints, plan.needs,
                        std::move(streams), std::move(assignment)},
                       threads);
}

void KernelProgram::run(std::vector<Stream> follows) {
  runner_->run({.blocking = true, .follows = std::move(follows)});
}

void KernelProgram::record(std::vector<Stream> follows, std::shared_ptr<Recorder> recorder) {
  const Graph::State recorded(runner_, {.follows = std::move(follows)}, std::move(recorder));
}

}  // namespace headrace::graph
