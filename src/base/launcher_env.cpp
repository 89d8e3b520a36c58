#include "base/launcher_env.h"

#include <cstdlib>
#include <utility>

namespace headrace {

std::optional<LauncherEnv> multi_rank_launcher_env() {
  const auto number = [](const char* name) -> std::optional<int> {
    const char* value = std::getenv(name);
    if (value == nullptr) return {};
    return static_cast<int>(std::strtol(value, nullptr, 10));
  };
  for (const auto& [rank, ranks] : {std::pair("RANK", "WORLD_SIZE"),
                                    {"OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"},
                                    {"PMI_RANK", "PMI_SIZE"},
                                    {"SLURM_PROCID", "SLURM_STEP_NUM_TASKS"},
                                    {"PADDLE_TRAINER_ID", "PADDLE_TRAINERS_NUM"}}) {
    if (const int count = number(ranks).value_or(1); count > 1) {
      return LauncherEnv{ranks, count, number(rank)};
    }
  }
  return {};
}

}  // namespace headrace
