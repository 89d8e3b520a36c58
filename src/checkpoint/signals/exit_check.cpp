#include "checkpoint/signals/exit_check.h"

#include <memory>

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

}  // namespace

void check_at_exit(const Task& task) {
  per_process<SaveFailures>().failures->track(task);
  finish_before_exit(task);
}

bool finish_saves() { return report_unobserved_failures(); }

}  // namespace headrace
