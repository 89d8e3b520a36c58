#pragma once

#include <optional>

namespace headrace {

// What torchrun, mpirun, srun or Paddle's launcher has told this process of its job.
struct LauncherEnv {
  const char* variable;  // that gave `ranks`
  int ranks;
  std::optional<int> rank;
};

// None unless the job has several ranks.
std::optional<LauncherEnv> multi_rank_launcher_env();

}  // namespace headrace
