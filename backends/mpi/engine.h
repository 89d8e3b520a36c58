// The engine that runs collectives on host tensors over MPI.
#pragma once

#include <mpi.h>

#include <memory>

#include "headrace/engine.h"

namespace headrace::mpi {

// Makes the engine for these `ranks` of `parent`. It blocks until all of them have called it with
// this tag. The caller must hold a FinalizeGuard.
std::unique_ptr<Engine> make_engine(MPI_Comm parent, MPI_Group ranks, int tag);

}  // namespace headrace::mpi
