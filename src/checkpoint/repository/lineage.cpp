#include "checkpoint/repository/lineage.h"

#include <algorithm>

namespace headrace {

History history_of(const StepMetadata& checkpoint) {
  History history = checkpoint.continues;
  if (!history.empty() && history.back().branch == checkpoint.branch) history.pop_back();
  history.push_back(checkpoint.id());
  return history;
}

std::int64_t run_of(const History& history) { return history.front().branch; }

std::int64_t run_of(const StepMetadata& checkpoint) {
  return checkpoint.continues.empty() ? checkpoint.branch : run_of(checkpoint.continues);
}

void Heads::add(const StepMetadata& checkpoint) {
  const auto [head, is_new] = by_run_.try_emplace(run_of(checkpoint), checkpoint);
  if (!is_new && head->second.id() < checkpoint.id()) head->second = checkpoint;
}

bool Heads::abandons(const StepMetadata& checkpoint) const {
  const auto found = by_run_.find(run_of(checkpoint));
  if (found == by_run_.end() || found->second.branch == checkpoint.branch) return false;
  return std::ranges::none_of(found->second.continues, [&](const CheckpointId& last) {
    return last.branch == checkpoint.branch && checkpoint.id() <= last;
  });
}

}  // namespace headrace
