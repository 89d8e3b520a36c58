// Calling MPI from threads that do not know when the program will finalise it.
#pragma once

#include <mpi.h>

#include <shared_mutex>

namespace headrace::mpi {

// Throws MPI's own words for `code`, unless it is a success.
void check(int code, const char* call);

// Holds off MPI_Finalize while it lives. Throws once that has begun.
class FinalizeGuard {
 public:
  FinalizeGuard();

  // Blocks until none is held, and refuses all later ones.
  static void end();

 private:
  std::shared_lock<std::shared_mutex> lock_;
};

// The level of thread support that MPI was initialised with.
int thread_level();

}  // namespace headrace::mpi
