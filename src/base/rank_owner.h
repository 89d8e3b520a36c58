// Distinguishes the process that is a rank from its children, which inherit the launcher's
// variables.
//
// A process leaves markers in its memory map, where its descendants read them through /proc. They
// need no cleaning up, and are also seen by children that started earlier. Where /proc or
// memfd_create is missing, no ancestor is found.
#pragma once

#include <optional>

namespace headrace {

// Records that this process is the rank that the launcher's variables now describe. It does nothing
// unless the job has several ranks.
void claim_rank();

// Records that this process has loaded the library, and so may claim a rank later.
void mark_possible_rank();

struct RankAncestors {
  // This is the id of an ancestor that is the same rank. It has claimed the rank, or it was started
  // with the same variables and is connected to the launcher's store.
  std::optional<int> owner;
  // This counts the ancestors that have loaded this library or a framework, and are not known to be
  // any rank. Each is either a wrapper of the real rank, or a rank that has not called the library
  // yet.
  int undecided = 0;
};

// Searches this process's ancestors for the owner of its rank. It finds nothing unless the
// launcher's variables describe a job with several ranks.
RankAncestors find_rank_ancestors();

}  // namespace headrace
