// This file translates an engine's calls into NCCL calls.
#pragma once

#include "headrace/engine.h"
#include "nccl/library.h"

namespace headrace::nccl {

// Makes the NCCL calls for `call`. The work is on the call's stream only once the communicator no
// longer reports ncclInProgress.
void issue(const Library& nccl, const Call& call, Handle communicator);

}  // namespace headrace::nccl
