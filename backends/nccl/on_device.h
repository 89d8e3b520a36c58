#pragma once

#include "base/errors.h"
#include "headrace/device.h"
#include "nccl/library.h"

namespace headrace::nccl {

// NCCL finds its GPU, and the meaning of the null stream, through the thread's current context.
template <typename Work>
void on_device(Device device, const Work& work) {
  try {
    flavor_of(device).context_of(device.index()).enter(work);
  } catch (const gpu::Failure& failure) {
    fail(Kind::device, device.name(), ": ", failure.what());
  }
}

}  // namespace headrace::nccl
