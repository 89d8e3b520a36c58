// Makes MPI safe to call from threads that do not know when the program will finalise it.
#pragma once

#include <mpi.h>

#include <shared_mutex>

namespace headrace::mpi {

// Throws with MPI's own message for `code`, unless it is MPI_SUCCESS.
void check(int code, const char* call);

// Delays MPI_Finalize for as long as it lives. The constructor throws once MPI_Finalize has begun.
class FinalizeGuard {
 public:
  FinalizeGuard();

  // Blocks until no guard is left, and makes every later guard throw.
  static void end();

 private:
  std::shared_lock<std::shared_mutex> lock_;
};

// Returns the level of thread support that MPI was initialised with.
int thread_level();

}  // namespace headrace::mpi
