// This file selects the GPU on which an NCCL call acts.
#pragma once

#include "base/errors.h"
#include "headrace/device.h"
#include "nccl/library.h"

namespace headrace::nccl {

// Runs `work` with the device's context current. NCCL uses the current context to choose the GPU
// and to interpret the null stream.
template <typename Work>
void on_device(Device device, const Work& work) {
  try {
    flavor_of(device).context_of(device.index()).enter(work);
  } catch (const gpu::Failure& failure) {
    fail(Kind::device, device.name(), ": ", failure.what());
  }
}

}  // namespace headrace::nccl
