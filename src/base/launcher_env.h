// Reads the environment variables that a job launcher sets.
#pragma once

#include <optional>

namespace headrace {

// Describes this process's job, as torchrun, mpirun, srun or Paddle's launcher reports it.
struct LauncherEnv {
  const char* variable;  // This is the name of the variable that `ranks` came from.
  int ranks;
  std::optional<int> rank;
};

// Returns the launcher's description of the job, or nothing if the job has only one rank.
std::optional<LauncherEnv> multi_rank_launcher_env();

}  // namespace headrace
