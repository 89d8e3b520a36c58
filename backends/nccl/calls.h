// This file translates an engine's calls into NCCL calls.
#pragma once

#include <cstddef>
#include <optional>

#include "headrace/engine.h"
#include "nccl/library.h"

namespace headrace::nccl {

struct Arithmetic {
  Type type;
  Operator op;
  std::size_t width;  // This is the size of one `type`, in bytes.
};

// Returns the NCCL type and operator for a reduction, or nothing if NCCL lacks it or would give
// another result than Reduction specifies.
std::optional<Arithmetic> arithmetic_of(DType dtype, Reduction reduction) noexcept;

// Makes the NCCL calls for `call`. The work is on the call's stream only once the communicator no
// longer reports ncclInProgress.
void issue(const Library& nccl, const Call& call, Handle communicator);

}  // namespace headrace::nccl
