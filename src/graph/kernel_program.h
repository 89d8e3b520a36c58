// A program whose operations are a framework's recorded kernels.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "graph/kernel_plan.h"
#include "graph/runner.h"

namespace headrace::graph {

// Runs a KernelPlan on a Program's runner. The kernels' memory belongs to the framework, so a run
// is ordered with other tasks only as the framework's own kernels are.
class KernelProgram {
 public:
  // `operations` has each step's work, which also frees and allocates what the plan says. On the
  // host, `threads` of them run at once. On a device, they run on the first of `streams`, which
  // must be as many as the plan has.
  KernelProgram(Device device, const KernelPlan& plan, std::vector<Operation> operations,
                std::size_t threads, std::vector<Stream> streams);

  // Blocks until the run has ended. It starts after the work that is now on `follows`.
  void run(std::vector<Stream> follows);
  // Has `recorder` rehearse and record a run. What it records does not need this object.
  void record(std::vector<Stream> follows, std::shared_ptr<Recorder> recorder);
  [[nodiscard]] std::string graphviz() const { return graphviz_of(runner_->schedule); }

 private:
  std::shared_ptr<Runner> runner_;
};

}  // namespace headrace::graph
