// Groups of the processes that mpirun or srun started. Link with headrace::mpi.
//
// Ranks that can share memory use MPI only inside these calls and `Group::subgroup`, on the calling
// thread. Otherwise MPI carries the host tensors, and must provide MPI_THREAD_MULTIPLE.
//
// Once any group has failed on a rank, its MPI_Finalize waits for the others no longer than
// `options.timeout`, and then aborts the job. A group may outlive MPI_Finalize.
#pragma once

#include <mpi.h>

#include "headrace/group.h"

namespace headrace::mpi {

// Forms a group of the ranks of `comm`, all of which must call this. The group uses a duplicate of
// `comm`, which keeps its traffic apart from the program's and lasts until MPI_Finalize.
Group group(MPI_Comm comm, GroupOptions options = {});

// Forms the group of all ranks. If the program has not initialised MPI, this initialises it, and
// finalises it at exit.
Group world(GroupOptions options = {});

}  // namespace headrace::mpi
