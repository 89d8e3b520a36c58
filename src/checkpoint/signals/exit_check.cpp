#include "checkpoint/signals/exit_check.h"

#include <cstdlib>
#include <memory>
#include <mutex>
#include <utility>
#include <vector>

#include "base/errors.h"
#include "base/process.h"
#include "headrace/checkpointer.h"
#include "runtime/unobserved.h"

namespace headrace {
namespace {

// A program that has seen the cause of a save's failure elsewhere still does not know that the
// checkpoint is missing, so each save is reported separately.
struct SaveFailures {
  std::shared_ptr<UnobservedFailures> failures =
      std::make_shared<UnobservedFailures>("a save", UnobservedFailures::Causes::separate);
};

struct ExitHooks {
  std::mutex mutex;
  std::vector<const ExitHook*> hooks;
};

}  // namespace

void check_at_exit(const Task& task) {
  per_process<SaveFailures>().failures->track(task);
  finish_before_exit(task);
}

ExitHook::ExitHook(std::function<void()> finish) : finish_(std::move(finish)) {
  // Handlers run in reverse order, so the one that waits for the tasks has to be there first.
  finish_before_exit({});
  static const bool is_registered = std::atexit(run_all) == 0;
  if (!is_registered) fail(Kind::memory, "cannot register a handler for the exit");
  auto& all = per_process<ExitHooks>();
  const std::scoped_lock lock(all.mutex);
  all.hooks.push_back(this);
}

ExitHook::~ExitHook() {
  auto& all = per_process<ExitHooks>();
  const std::scoped_lock lock(all.mutex);
  std::erase(all.hooks, this);
}

void ExitHook::run_all() {
  auto& all = per_process<ExitHooks>();
  const std::scoped_lock lock(all.mutex);
  for (const ExitHook* hook : all.hooks) hook->finish_();
}

bool finish_saves() {
  ExitHook::run_all();
  return report_unobserved_failures();
}

}  // namespace headrace
